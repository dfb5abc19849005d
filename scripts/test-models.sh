#!/bin/sh
# The tests that need PyTorch, downloads or an installed tcc.
set -eu
scripts/setup.sh models
bin=$(scripts/venv.sh)
export PYTHONPATH="$PWD/scripts/python:$PWD/examples"
"$bin/pytest" -q -p no:cacheprovider scripts/python examples
PYTHONPATH='' PYTHON=$bin/python scripts/package/install_test.sh
