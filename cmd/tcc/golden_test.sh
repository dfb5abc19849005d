#!/bin/bash
# Each workload, at full size, compiles to the files in testdata/golden/. `make golden` rewrites them.
. scripts/testing.sh

if [ -n "${TCC_GOLDEN:-}" ]; then
    mkdir -p testdata/golden
    compare=()
else
    compare=(--diff)
fi
for graph in testdata/workloads/*.yaml; do
    golden=testdata/golden/$(basename "$graph" .yaml)
    ok "$TCC" "$graph" -o "$golden.cu" --report "$golden.json" --verify "${compare[@]}"
done
summary
