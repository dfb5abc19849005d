#!/bin/bash
# run.sh RUNS FUZZER...: gives each the same inputs on every machine, however quick. Any crash stays beside the fuzzer.
set -eu
runs=$1
shift
for fuzzer in "$@"; do
    name=$(basename "$fuzzer")
    seeds=$fuzzer.seeds
    rm -rf "$seeds" && mkdir "$seeds"
    case $name in
    graph) cp testdata/cases/* testdata/workloads/* examples/llama.yaml "$seeds" && csplit -s -f "$seeds/bad" -n 3 testdata/errors.txt '/^=== /' '{*}' &&
        sed -i '/^=== /d; /^=>$/,$d' "$seeds"/bad* ;;
    target) cp configs/* "$seeds" ;;
    size) printf '(A + 2) * -B / tp - 4.0' > "$seeds/sum" ;;
    safetensors)
        header='{"__metadata__":{"a":"\u00e9"},"x":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]}}'
        printf '%b\0\0\0\0\0\0\0%s0123456789ab' "\\0$(printf %o ${#header})" "$header" > "$seeds/small"
        ;;
    esac
    printf %s "$(find "$seeds" -type f | LC_ALL=C sort | paste -sd,)" > "$seeds.list"
    if ! "$fuzzer" -seed=1 -runs="$runs" -timeout=20 -max_len=8192 -artifact_prefix="$fuzzer." \
        -seed_inputs="@$seeds.list" > "$fuzzer.log" 2>&1; then
        tail -n 60 "$fuzzer.log"
        exit 1
    fi
    echo "fuzz $name: $(tail -n 1 "$fuzzer.log")"
done
