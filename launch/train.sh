#!/usr/bin/env bash
# Starts this machine's share of a run, in the active environment.
#
#   launch/train.sh pretrain --config mae_vit_b data.train=DATA                   all GPUs here
#   NODES=2 NODE=0 HEAD=first-host launch/train.sh pretrain --config ...          on each machine
#
# GPUS is the number of processes on each machine, and PORT one that is free on HEAD.
set -euo pipefail
command=${1:?Give pretrain, finetune, knn or probe, and then its arguments.}
shift
nodes=${NODES:-1}
gpus=${GPUS:-$(python3 -c 'import torch; print(max(1, torch.accelerator.device_count()))')}
settings=$(dirname "$0")/accelerate

if [ "$nodes" -gt 1 ]; then
    options=(--config_file "$settings/several_nodes.yaml" --num_machines "$nodes"
        --machine_rank "${NODE:?Set NODE, from 0.}"
        --main_process_ip "${HEAD:?Set HEAD to the address of node 0.}")
elif [ "$gpus" -gt 1 ]; then
    options=(--config_file "$settings/one_node.yaml")
else
    exec python3 -m "sslvit.$command" "$@"  # the launcher would leave it five seconds to save
fi

# A launcher that is told to stop leaves its processes 30 seconds, which a large checkpoint may
# exceed. Later versions of torch than 2.11 can be given more; here signals also go past it.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
(
    trap '' USR1
    exec accelerate launch --quiet "${options[@]}" --num_processes "$((nodes * gpus))" \
        --main_process_port "${PORT:-29500}" -m "sslvit.$command" "$@"
) &
launcher=$!
trap 'pkill -TERM -P "$launcher" || kill "$launcher"' INT TERM USR1
set +e
while wait "$launcher"; status=$?; kill -0 "$launcher" 2>/dev/null; do :; done  # a trap ends `wait`
exit "$status"
