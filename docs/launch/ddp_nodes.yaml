# Several nodes, a whole model on each GPU.
# On each node, add --machine_rank, --main_process_ip and --main_process_port. num_processes counts all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
rdzv_backend: static
same_network: true
