#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
bash launch/setup.sh dev
exec .venv/bin/python -m pytest --numprocesses 2 --dist worksteal "$@"
