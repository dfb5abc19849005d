#!/bin/bash
# What --emit prints besides CUDA is taken by the tools that it is meant for.
. scripts/testing.sh

for graph in testdata/workloads/*.yaml; do
    ok "$TCC" "$graph" --emit trace -o "$work/trace.json"
    ok grep -q '"ph": *"X"' "$work/trace.json"
    ok "$TCC" "$graph" --emit dot -o "$work/$(basename "$graph" .yaml).dot"
    cat "$work/trace.json" >> "$work/traces"
done
ok "$TCC" testdata/awkward_names.yaml --emit dot -o "$work/awkward.dot"
ok "$TCC" testdata/awkward_names.yaml --emit trace -o "$work/trace.json"
if command -v python3 > /dev/null; then
    ok python3 -m json.tool "$work/trace.json"
    ok python3 -c 'import json, sys
text, decoder = open(sys.argv[1]).read(), json.JSONDecoder()
while text := text.lstrip():
    text = text[decoder.raw_decode(text)[1]:]' "$work/traces"
fi
if command -v dot > /dev/null; then ok dot -Tcanon "$work"/*.dot; fi

# One rank's program compiles again, to the same bits.
ok "$TCC" run examples/mlp_inputs.yaml -o "$work/in" --device host
ok "$TCC" testdata/workloads/llama_mlp.yaml --small --emit spmd -o "$work/spmd.yaml"
ok "$TCC" run testdata/workloads/llama_mlp.yaml --small -i "$work/in" -o "$work/first" --device host
ok "$TCC" run "$work/spmd.yaml" -i "$work/in" -o "$work/again" --device host
ok cmp "$work/first" "$work/again"
for graph in testdata/workloads/*.yaml; do
    grep -q '^pipeline:' "$graph" && continue
    ok "$TCC" "$graph" --emit spmd -o "$work/spmd.yaml" --report "$work/first.json"
    ok "$TCC" "$work/spmd.yaml" -o "$work/again.cu" --report "$work/again.json"
    ok diff <(sed -n '/"totals"/,/"bytes_sent"/p' "$work/first.json") <(sed -n '/"totals"/,/"bytes_sent"/p' "$work/again.json") || echo "$graph"
done
summary
