#!/usr/bin/env bash
# Sets up .venv and times sslvit beside its peers. Usage: launch/benchmark.sh PHOTOS [--help]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bash "$root/launch/setup.sh" dev
# lightly's other dependencies would replace our OmegaConf, and its DINO needs none of them.
"$root/.venv/bin/python" -m pip install --quiet --no-deps 'lightly==1.6.*' lightning-utilities
exec "$root/.venv/bin/python" "$root/benchmarks/speed.py" "$@"
