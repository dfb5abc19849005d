#!/bin/bash
# Graphs at and past the limits, with 1 GB of memory and a small stack. With TCC_SOAK, the large files too.
. scripts/testing.sh

# A sanitizer reserves far more than it uses, and has larger frames.
capped() { (
    [ -n "${TCC_SANITIZE:-}" ] || ulimit -v 1048576 -s 512
    exec "$TCC" "$work/graph" -o "$work/out.cu" --report "$work/out.json" "$@"
); }
compiles() { cat > "$work/graph" && ok capped --verify "$@"; }
refused() { cat > "$work/graph" && exits 1 capped && said "$1"; }
repeated() { yes -- "$1" | head -n "$2" | tr -d '\n'; }
# chain COUNT ODD EVEN: nodes that each read the one before, with these ops in turn.
chain() {
    printf 'inputs: [{name: v0, dtype: f32, shape: [6, 10]}]\nnodes:\n'
    awk -v n="$1" -v odd="$2" -v even="$3" \
        'BEGIN { for (i = 1; i <= n; i++) printf "- {name: v%d, args: [v%d], op: %s}\n", i, i - 1, i % 2 ? odd : even }'
}

refused '64 levels' < <(repeated '[' 1000000)
refused '64 levels' < <(echo '{"doc":' && repeated '[' 1000000)
refused '2^40 elements' <<< '{inputs: [{name: x, dtype: f32, shape: [4294967296, 4294967296]}], outputs: [x]}'
refused '65,536 ranks' <<< '{mesh: [{name: a, size: 65536}, {name: b, size: 2}], outputs: [x]}'
refused 'aliases expanded' < <(echo 'x-0: &a0 {k: 1}' && for i in {1..99}; do echo "x-$i: &a$i {<<: [*a$((i - 1)), *a$((i - 1))]}"; done)

compiles < <(chain 20000 tanh sin && echo 'outputs: [v20000]')
compiles < <(chain 5000 'tanh, recompute: true' sin && echo '- {name: g, op: grad, args: [v5000, v0]}' && echo 'outputs: [g]')
compiles < <(chain 2000 'reshape, shape: [4, 15]' transpose && echo 'outputs: [v2000]')
compiles < <(chain 0 '' '' && echo "- {name: y, op: concat, dim: 0, args: [$(repeated v0, 10000)]}" && echo 'outputs: [y]')

pipeline='dims: {M: 1}
mesh: [{name: pp, size: 2}, {name: dp, size: 1}]
pipeline: {axis: pp, microbatches: M}
inputs: [{name: x, dtype: f32, shape: [M*dp, 8], sharding: [dp, null], microbatch_dim: 0}, {name: w, dtype: f32, shape: [8, 8]}]
nodes: [{name: h, op: linear, args: [x, w]}, {name: y, op: tanh, args: [h], stage: pp-1}, {name: g, op: grad, args: [y, w]}]
outputs: [g]'
compiles -D M=65536 <<< "$pipeline"
compiles -D M=16 --mesh pp=1024,dp=64 <<< "$pipeline"
compiles --mesh tp=65536 -D S=65536,F=65536 < testdata/workloads/llama_mlp.yaml

for shape in 1099511627689 '274877906944, 4' '4, 274877906944' '1048576, 1048576'; do
    compiles <<< "{inputs: [{name: x, dtype: f32, shape: [$shape]}], outputs: [y, best, g], nodes: [
        {name: y, op: softmax, args: [x]}, {name: best, op: argmax, args: [x], dim: 0}, {name: g, op: grad, args: [y, x, x]}]}"
    exits 1 grep -E '": -[0-9]' "$work/out.json"
done

if [ -n "${TCC_SOAK:-}" ]; then
    refused '1,000,000 nodes' < <(chain 1000001 neg neg)
    refused '1,000,000 nodes' < <(echo '{"nodes": [' && repeated '{"name": "v", "op": "neg", "args": ["v"]},' 1000001)
    refused '24,000,000 keys' < <(printf 'doc: [[' && repeated 0, 25000000)
    refused '24,000,000 keys' < <(printf '{"doc": [[' && repeated 0, 120000000)
    refused '256 MiB' < <(head -c 257M /dev/zero)
fi

# A kill at any moment leaves each output as it was, or whole.
{ chain 5000 'softmax, dim: 0' tanh && echo 'outputs: [v5000]'; } > "$work/graph"
ok "$TCC" "$work/graph" -o "$work/out.cu" && cp "$work/out.cu" "$work/new"
for moment in 0.02 0.05 0.1 0.2 0.3; do
    echo old | tee "$work/old" > "$work/out.cu"
    { timeout -s KILL "$moment" "$TCC" "$work/graph" -o "$work/out.cu"; } 2> /dev/null
    cmp -s "$work/out.cu" "$work/old" || ok cmp "$work/out.cu" "$work/new"
done
summary
