#!/bin/bash
# Graphs that some compiler once got wrong, through the twin. With TCC_SOAK, also on tiny and without fusion.
. scripts/testing.sh

for graph in testdata/cases/*.yaml; do
    ok "$TCC" check "$graph" --device host
    [ -n "${TCC_SOAK:-}" ] || continue
    ok "$TCC" check "$graph" --device host --target tiny --seeds 5
    ok "$TCC" check "$graph" --device host -O0
done
ok "$TCC" check testdata/cases/peer_sum_beside_nccl.yaml --device host --target tiny --overlap kernel --seed 78 --seeds 4
ok "$TCC" check testdata/cases/rooted_sum_beside_nccl.yaml --device host --target tiny --overlap peer --seeds 2
summary
