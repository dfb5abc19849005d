#!/bin/sh
# Every benchmark. Those that need PyTorch run where it is installed: in TCC_VENV, in the build's venv, or in python3.
set -eu
python=${TCC_VENV:-$TCC_BUILD/venv}/bin/python
[ -x "$python" ] || python=python3
export PYTHONPATH="$PWD/scripts/python"

for name in traffic overlap model model_hopper scaling compile_time; do
    "$python" "scripts/bench/$name.py"
done

gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())' 2> /dev/null) || gpus=0
if [ "$gpus" = 0 ]; then
    printf '\nPyTorch sees no GPU here, so no kernel was timed.\n'
    exit 0
fi
"$python" scripts/bench/matmul.py
"$python" scripts/bench/grouped.py
scripts/bench/one_rank.sh
"$python" scripts/bench/race.py
[ "$gpus" = 1 ] || "$python" -m torch.distributed.run --standalone --nproc-per-node "$gpus" scripts/bench/many_gpus.py
