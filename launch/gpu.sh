#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the CUDA tests, then the benchmark.
# Usage: launch/gpu.sh [--no-setup] PHOTOS [the benchmark's flags]
# With --no-setup it uses the active environment and installs nothing.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
if [ "${1:-}" = --no-setup ]; then
    shift
    benchmark=(python3 "$root/benchmarks/speed.py")
else
    bash "$root/launch/setup.sh" dev
    PATH=$root/.venv/bin:$PATH
    benchmark=("$root/launch/benchmark.sh")
fi
: "${1:?Name a folder of a few hundred JPEG photos.}"

python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no CUDA GPU.")'
status=0
(cd "$root" && python3 -m pytest -m cuda) || status=$?
"${benchmark[@]}" "$@"
exit "$status"
