# FSDP2 on one node. Add --num_processes for another number of GPUs.
#   accelerate launch --config_file launch_configs/fsdp2.yaml examples/train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  # RAM-efficient loading can untie weights.
  fsdp_cpu_ram_efficient_loading: false
