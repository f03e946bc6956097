# DDP on one node. Add --num_processes for another number of GPUs.
#   accelerate launch --config_file launch_configs/ddp.yaml examples/train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
