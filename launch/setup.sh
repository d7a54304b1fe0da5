#!/usr/bin/env bash
# Installs this checkout into .venv, once for each version of pyproject.toml and of this script.
# Usage: launch/setup.sh [dev]     PYTHON names the interpreter (3.11 or newer).
set -euo pipefail
cd "$(dirname "$0")/.."


python=${PYTHON:-python3}
stamp=.venv/.installed-${1:-base}
recipe() { cat pyproject.toml launch/setup.sh; }
if cmp -s <(recipe) "$stamp" || cmp -s <(recipe) .venv/.installed-dev; then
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
.venv/bin/python -m pip install --quiet --editable ".[dicom,heic,parquet${1:+,$1}]"
if [ "${1:-}" = dev ]; then
    # lightly's other dependencies would replace our OmegaConf, and its DINO needs none of them.
    .venv/bin/python -m pip install --quiet --no-deps 'lightly==1.6.*' lightning-utilities
fi
recipe > "$stamp"
