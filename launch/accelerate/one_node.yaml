# One machine. Set num_processes to its GPUs.
# Precision and compiling are sslvit's own keys: train.precision and train.compile.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
mixed_precision: "no"
use_cpu: false
