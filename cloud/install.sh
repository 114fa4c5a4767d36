#!/bin/sh
# Install this checkout into its .venv, with the versions of requirements.lock, so that all nodes run the same.
set -eu
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3.14}
if [ ! -x .venv/bin/python3.14 ]; then
    "$PYTHON" -V | grep -qF ' 3.14.' || { echo 'raybat needs Python 3.14: set PYTHON.' >&2; exit 1; }
    rm -rf .venv
fi
test -x .venv/bin/pip || "$PYTHON" -m venv .venv
.venv/bin/pip install --quiet --no-cache-dir --no-deps --requirement cloud/requirements.lock
.venv/bin/pip install --quiet --no-cache-dir --no-deps --editable .
