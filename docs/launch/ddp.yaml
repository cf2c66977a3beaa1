# One node, a whole model on each GPU. Override the count with: accelerate launch --num_processes N
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
