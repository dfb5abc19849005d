#!/bin/sh
# The tests that need PyTorch, downloads or an installed tcc.
set -eu
scripts/setup.sh models
bin=$(scripts/venv.sh)
export PYTHONPATH="$PWD/scripts/python:$PWD/examples"
"$bin/pytest" -q -p no:cacheprovider scripts/python examples
"$bin/python" scripts/bench/race.py --rehearse --jobs 2 llama8b_decode_1 fp8_linear_step
"$bin/python" scripts/bench/matmul.py --rehearse
"$bin/python" scripts/bench/grouped.py --rehearse
"$bin/python" -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node 2 scripts/bench/many_gpus.py --rehearse
PYTHONPATH='' PYTHON=$bin/python scripts/package/install_test.sh
