# Several machines. num_processes counts all their GPUs, and each has its own machine_rank.
# Without mixed_precision or dynamo_config, sslvit chooses them: see docs/reference/accelerate.md.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1  # set it to the address of machine 0
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
