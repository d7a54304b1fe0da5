#!/usr/bin/env bash
# Sets up .venv and times sslvit beside its peers. Usage: launch/benchmark.sh PHOTOS [--help]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bash "$root/launch/setup.sh" dev
exec "$root/.venv/bin/python" "$root/benchmarks/speed.py" "$@"
