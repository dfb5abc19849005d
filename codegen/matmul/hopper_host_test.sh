#!/bin/bash
# Builds hopper_host.cu around a generated file, and around a copy of the kernel in which each line that is marked
# "sync" can be skipped.
. scripts/testing.sh
"$TCC" testdata/hopper/collectives.yaml --target testdata/hopper/target.yaml --overlap kernel -o "$work/kernels.cu"
header=runtime/include/tcc_hopper_matmul.cuh
sed -E 's|^( *)(.*;) +/\* sync: (.*) \*/$|\1if (!is_skipped("\3")) { \2 }|' $header > "$work/tcc_hopper_matmul.cuh"
sed -nE 's|.*; +/\* sync: (.*) \*/$|"\1",|p' $header > "$work/marks.inc"

# No wait or fence lacks its mark.
waits='tcc_(barrier_await|await_[a-z_]+|fence_async_[a-z]+|sync_[a-z]+|begin_products|publish_barriers)\b'
ok test "$(grep -cE "$waits" $header)" = "$(wc -l < "$work/marks.inc")"

# shellcheck disable=SC2046,SC2086 # the flags are words
ok c++ -std=c++17 -O1 -w $TCC_SANITIZE -I. -I"$work" $("$TCC" --cflags --device host) -x c++ codegen/matmul/hopper_host.cu \
    $("$TCC" --libs --device host) -o "$work/test" && ok "$work/test" && said "3 passed"
said "runs without its Hopper kernels: the file was not built for sm_90a"
summary
