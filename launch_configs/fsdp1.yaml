# FSDP1 on one node. Add --num_processes for another number of GPUs.
#   accelerate launch --config_file launch_configs/fsdp1.yaml examples/train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 1
  fsdp_reshard_after_forward: FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_use_orig_params: true
  fsdp_sync_module_states: true
  # RAM-efficient loading can untie weights.
  fsdp_cpu_ram_efficient_loading: false
