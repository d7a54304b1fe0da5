#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the main job, the CUDA tests, speed beside the peers and a
# profile, with a summary for a bug report.
# Usage: launch/gpu.sh [--no-setup] PHOTOS [--parts main tests ...] [--out DIR] [--help]
# With --no-setup it uses the active environment, installs nothing and needs no network.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ "${1:-}" = --no-setup ]; then
    shift
else
    bash "$root/launch/setup.sh" dev
    PATH=$root/.venv/bin:$PATH
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec python3 "$root/benchmarks/gpu_check.py" "$@"
