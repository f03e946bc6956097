# DeepSpeed ZeRO-2 on one node. Add --num_processes for another number of GPUs.
#   accelerate launch --config_file launch_configs/zero2.yaml examples/train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 1
  gradient_clipping: 1.0
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
