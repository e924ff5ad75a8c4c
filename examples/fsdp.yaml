# For `accelerate launch --config_file`: one machine whose GPUs share a model's weights, gradients and moments.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  # Each checkpoint must be a whole model, since the analysis loads it in one process.
  fsdp_state_dict_type: FULL_STATE_DICT
  # Every process checks the model before training, and so needs real weights.
  fsdp_cpu_ram_efficient_loading: false
