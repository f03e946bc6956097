# DeepSpeed ZeRO-2 on one GPU. Set offload_optimizer_device to cpu for a larger model.
#   accelerate launch --config_file launch_configs/deepspeed_single_gpu.yaml examples/train.py
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 1
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 1
  gradient_clipping: 1.0
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
