# One machine. Set num_processes to its GPUs.
# Without mixed_precision or dynamo_config, sslvit chooses them: see docs/reference/accelerate.md.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
use_cpu: false
