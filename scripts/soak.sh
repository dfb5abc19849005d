#!/bin/bash
# The full matrices. Tests that have a longer form take it when TCC_SOAK is set.
. scripts/testing.sh

# codegen/overlap/overlap_test.c has the other strategies and workloads.
for name in llama_mlp gpt3_mlp batch_first_mlp; do
    for ranks in 1 2 4 8; do
        for overlap in none ring; do
            ok "$TCC" check "testdata/workloads/$name.yaml" --small --device host --mesh "tp=$ranks" --overlap "$overlap" \
                --seeds 20
        done
    done
    echo "$name: $passed passed so far, $failed failed"
done

TCC_REHEARSAL=1 ok scripts/gpu-check.sh

mapfile -t longer < <(grep -rlE --include='*_test.*' 'TCC_SOAK|is_soak' cmd codegen ir lib runtime | sed -E "s|(.*)\.cu?$|$TCC_BUILD/\1|")
TCC_SOAK=${TCC_SOAK:-1} TCC_TEST_SECONDS=0 scripts/run-tests.sh "${longer[@]}" || failed=$((failed + 1))
bin=$(scripts/venv.sh)
mapfile -t longer < <(grep -l TCC_SOAK scripts/python/*_test.py examples/*_test.py)
TCC_SOAK=1 PYTHONPATH="$PWD/scripts/python:$PWD/examples" "$bin/pytest" -q -s -p no:cacheprovider "${longer[@]}" ||
    failed=$((failed + 1))
summary
