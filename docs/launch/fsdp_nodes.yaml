# Several nodes, the base weights sharded over all their GPUs.
# On each node, add --machine_rank, --main_process_ip and --main_process_port. num_processes counts all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
