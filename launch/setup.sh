#!/usr/bin/env bash
# Installs this checkout into .venv, once for each version of pyproject.toml.
# Usage: launch/setup.sh [dev]     PYTHON names the interpreter (3.11 or newer).
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
stamp=.venv/.installed-${1:-base}
if cmp -s pyproject.toml "$stamp" || cmp -s pyproject.toml .venv/.installed-dev; then
    exit 0
fi
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "sslvit needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
    exit 2
fi

echo "Installing into .venv. With PyTorch this takes a few minutes, once."
[ -x .venv/bin/pip ] || "$python" -m venv .venv
.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
cp pyproject.toml "$stamp"
