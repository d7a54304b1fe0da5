# One process: a GPU, or the CPU if there is none.
# Precision and compiling are sslvit's own keys: train.precision and train.compile.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
mixed_precision: "no"
use_cpu: false
