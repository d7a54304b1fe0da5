#!/usr/bin/env bash
# Installs this checkout into .venv, once for each version of pyproject.toml.
# Usage: launch/setup.sh [dev|peers]     PYTHON names the interpreter (3.11 or newer).
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "${1:-}" = peers ]; then
    bash launch/setup.sh dev
    # lightly's other dependencies would replace our OmegaConf, and its DINO needs none of them.
    exec .venv/bin/python -m pip install --quiet --no-deps 'lightly==1.6.*' lightning-utilities
fi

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
build=$(.venv/bin/python -m sslvit.runtime.cards)
if [ -n "$build" ]; then
    echo "PyTorch's usual build does not suit this GPU or its driver. Taking $build."
    .venv/bin/python -m pip install --quiet uv
    .venv/bin/uv pip install --quiet --python .venv/bin/python --torch-backend="$build" \
        --reinstall-package torch --reinstall-package torchvision 'torch>=2.11,<3' torchvision
fi
.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
cp pyproject.toml "$stamp"
