#!/bin/sh
# Compiles a tensor-parallel Llama MLP, shows the plan, and checks it at a small size.
set -eu
graph=testdata/workloads/llama_mlp.yaml
out=$TCC_BUILD/demo
mkdir -p "$out"

show() {
    printf '\n$ tcc %s\n' "$*"
    "$TCC" "$@"
}

show "$graph" -o "$out/kernels.cu"
wc -l "$out/kernels.cu" "$out/kernels.h"
show explain "$graph"
show check "$graph" --dry
show check "$graph" --small --overlap kernel
