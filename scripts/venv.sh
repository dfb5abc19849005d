#!/bin/sh
# Makes the Python environment of the lint and the model tests, if need be, and prints its bin directory.
# TCC_VENV names one to use instead.
set -eu
venv=${TCC_VENV:-${TCC_BUILD:-build}/venv}
if [ -z "${TCC_VENV:-}" ] && ! cmp -s scripts/requirements.txt "$venv/requirements.txt"; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet -r scripts/requirements.txt >&2
    cp scripts/requirements.txt "$venv"
fi
cd "$venv/bin" && pwd
