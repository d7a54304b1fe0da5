#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the CUDA tests, then the benchmark.
# With --no-setup it uses the active environment and installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ "${1:-}" != --no-setup ]; then
    bash launch/setup.sh dev
    PATH=$PWD/.venv/bin:$PATH
fi
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no CUDA GPU.")'
status=0
python3 -m pytest -m cuda || status=$?
python3 benchmarks/mae_step.py --beside-peer transformers-compiled sslvit sslvit-compiled
exit "$status"
