#!/usr/bin/env bash
# Writes the reference pages from the code, and builds the manual into site/. A broken link fails.
set -euo pipefail
cd "$(dirname "$0")/.."
bash launch/setup.sh dev
.venv/bin/python tools/write_reference.py
exec .venv/bin/zensical build --strict --clean
