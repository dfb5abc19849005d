#!/bin/sh
# One rank's side of the MLPs' collective matmuls, on a Hopper GPU. one_rank.cu says what stands in for the peers.
set -eu
"$TCC" --nvcc-flags | grep -q sm_90a || exit 0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for case in llama_mlp:8192 llama_mlp:2048 gpt3_mlp:8192; do
    "$TCC" "testdata/workloads/${case%:*}.yaml" -D B=1 -D "S=${case#*:}" -o "$work/$case.cu"
    # shellcheck disable=SC2046 # the flags are words
    "$TCC_NVCC" -O2 $("$TCC" --nvcc-flags) $("$TCC" --cflags) -I. -include "$work/$case.cu" scripts/bench/one_rank.cu \
        $("$TCC" --libs) -o "$work/$case" &
done
wait
for case in llama_mlp:8192 llama_mlp:2048 gpt3_mlp:8192; do
    printf '\nOne rank of eight in %s at %s tokens, timed\n' "${case%:*}" "${case#*:}"
    "$work/$case"
done
