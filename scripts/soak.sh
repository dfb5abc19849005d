#!/bin/bash
# The full matrices. Tests that have a longer form take it when TCC_SOAK is set.
. scripts/testing.sh

for name in llama_mlp gpt3_mlp batch_first_mlp fp8_mlp decode_mlp llama_block; do
    for ranks in 1 2 3 4 8; do
        for overlap in none ring peer kernel; do
            ok "$TCC" check "testdata/workloads/$name.yaml" --small --device host --mesh "tp=$ranks" --overlap "$overlap" \
                --seeds 20 --runs 3 --hold-back $((ranks - 1))
        done
    done
    echo "$name: $passed passed so far, $failed failed"
done

TCC_REHEARSAL=1 ok scripts/gpu-check.sh

mapfile -t longer < <(grep -rl --include='*_test.*' TCC_SOAK cmd codegen ir lib runtime | sed -E "s|(.*)\.cu?$|$TCC_BUILD/\1|")
TCC_SOAK=${TCC_SOAK:-1} TCC_TEST_SECONDS=0 scripts/run-tests.sh "${longer[@]}" || failed=$((failed + 1))
summary
