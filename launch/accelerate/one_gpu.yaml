# One process: a GPU, or the CPU if there is none.
# Without mixed_precision or dynamo_config, sslvit chooses them: see docs/reference/accelerate.md.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
use_cpu: false
