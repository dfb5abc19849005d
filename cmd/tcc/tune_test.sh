#!/bin/bash
# bench and tune on the twin, with a clock by which only some events take time.
. scripts/testing.sh
export TCC_CACHE_DIR=$work/cache
cat > "$work/g.yaml" << 'GRAPH'
mesh: [{name: tp, size: 2}]
dims: {T: 64}
inputs:
  - {name: x, dtype: f32, shape: [T, 32], sharding: [tp, null]}
  - {name: w, dtype: f32, shape: [64, 32], sharding: [tp, null]}
nodes:
  - {name: y, op: linear, args: [x, w]}
  - {name: z, op: relu, args: [y], sharding: [null, tp]}
outputs: [{name: z, sharding: [null, tp]}]
GRAPH
graph=("$work/g.yaml" --target tiny)
timed=("${graph[@]}" --device host --repeat 3)

ok "$TCC" bench "${timed[@]}" && said "estimated by the model, not timed" && said "--overlap none"
exits 1 "$TCC" tune "${timed[@]}" && said "needs a GPU"

# A matmul call takes 10 us on the slowest rank, and 5 on the other. The model cuts the product into two calls.
export TCC_TWIN_CLOCK="0 10 0"
ok "$TCC" bench "${timed[@]}" --json && said '"this plan": {"us": 20.0' && said '"-O0": {"us": 10.0' &&
    said '"kind": "collective_matmul", "name": "y", "us": 20.0'
ok "$TCC" tune "${timed[@]}" -o "$work/tuning" && said "= none: 10.0 us, kept" && said "cuBLASLt algorithm"
ok cat "$work/tuning" && said "from 20.0 to 10.0 us"
ok "$TCC" "${graph[@]}" --tuning "$work/tuning" -o - && cp "$work/said" "$work/tuned"
ok "$TCC" "${graph[@]}" --overlap none -o - && cp "$work/said" "$work/plain" && ok cmp "$work/tuned" "$work/plain"
ok "$TCC" explain "${graph[@]}" --tuning "$work/tuning" && said "overruled by tuning"
ok "$TCC" explain "${graph[@]}" --tuning "$work/tuning" -D T=128 && said "tuning:5:3: warning: ignored: the plan has no such work"
ok "$TCC" explain "$work/g.yaml" --tuning "$work/tuning" && said "warning: ignored: this was tuned for tiny"
exits 1 "$TCC" explain "${graph[@]}" --tuning "$work/g.yaml" && said "tcc tune writes one"

# A bucket is timed and tuned as a graph of its size is.
sed 's/T: 64/T: {buckets: [32, 64]}/' "$work/g.yaml" > "$work/buckets.yaml"
ok "$TCC" bench "$work/buckets.yaml" "${timed[@]:1}" && said "With T = 32" && said "median"
ok "$TCC" tune "$work/buckets.yaml" "${timed[@]:1}" -o "$work/for_buckets" && said "= none: 10.0 us, kept"
ok "$TCC" explain "$work/buckets.yaml" --target tiny --tuning "$work/for_buckets" -Werror && said "overruled by tuning"

sed 's/^cublaslt: 0/cublaslt: 7/; s/^}/"cuBLASLt algorithm for 1 of f32 64 x 32 x 32, NT": 2}/' "$work/tuning" > "$work/older"
ok "$TCC" check "${graph[@]}" --device host --tuning "$work/older" && said "tuned for cuBLASLt 7"

ok "$TCC" tune testdata/cases/copy_then_update.yaml --device host --repeat 1 && said "threads in a block"

# A baseline that outgrows the GPU is left out, and the rest is still timed.
echo '{name: cramped, base: tiny, memory_bytes: 1048576}' > "$work/cramped.yaml"
echo '{inputs: [{name: a, dtype: f32, shape: [1024, 1]}, {name: b, dtype: f32, shape: [512]}], outputs: [y],
       nodes: [{name: p, op: mul, args: [a, b]}, {name: y, op: max, args: [p]}]}' > "$work/outer.yaml"
ok "$TCC" bench "$work/outer.yaml" --target "$work/cramped.yaml" --device host --repeat 1 &&
    said "median" && said "not timed: it does not fit in memory"

# The fastest candidate is made wrong, and must lose.
cat > "$work/c++" << 'SCRIPT'
#!/bin/bash
grep -qE 'TCC_STRATEGY_(RING|PEER)' "${@: -3:1}" || sed -i 's/tcc_relu(/tcc_neg(/' "${@: -3:1}"
exec c++ "$@"
SCRIPT
chmod +x "$work/c++"
ok env CXX="$work/c++" "$TCC" tune "${timed[@]}" && said "= none: rejected, as its results differ" && said "from 20.0 to 20.0 us"
summary
