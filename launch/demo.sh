#!/usr/bin/env bash
# Sets up .venv and runs the demo. Arguments go to `sslvit demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bash "$root/launch/setup.sh"
exec "$root/.venv/bin/sslvit" demo "$@"
