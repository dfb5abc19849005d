#!/bin/bash
# Sizes at run time, as the command line and a C caller meet them; and plans that share communicators.
. scripts/testing.sh
read -r -a cflags < <("$TCC" --cflags --device host)
read -r -a libs < <(echo "$("$TCC" --libs --device host) ${TCC_SANITIZE:-}")
mlp=$PWD/testdata/workloads/llama_mlp.yaml
cd "$work" || exit 1

cat > centre.yaml << 'GRAPH'
name: centre
dims: {T: {buckets: [4, 32]}}
mesh: [{name: d, size: 3}]
inputs: [{name: x, dtype: f32, shape: [T, 2], sharding: [d, null]}, {name: w, dtype: f32, shape: [T, 1]}]
nodes: [{name: y, op: sub, args: [x, {op: mean, args: [x], dims: [0]}]}, {name: z, op: mul, args: [y, w]}]
outputs: [{name: z, sharding: [d, null]}]
GRAPH
# Row i of x is i, and w is 2, so z is 2i - (T - 1).
rows() {
    "$TCC" run - -o in --device host <<< "{nodes: [{name: x, op: iota, dtype: f32, shape: [$1, 2], dim: 0},
        {name: w, op: constant, dtype: f32, value: 2, shape: [${2:-$1}, 1]}], outputs: [x, w]}"
}
for T in 1 4 5 32; do
    "$TCC" run - -o wanted --device host <<< "{nodes: [{name: i, op: iota, dtype: f32, shape: [$T, 2], dim: 0},
        {name: z, op: sub, args: [{op: mul, args: [i, 2]}, $((T - 1))]}], outputs: [z]}"
    ok rows $T && ok "$TCC" run centre.yaml -i in -o out --device host && ok cmp out wanted
done
rows 33 && exits 1 "$TCC" run centre.yaml -i in -o never --device host && said "'T' is 33"
rows 4 5 && exits 1 "$TCC" run centre.yaml -i in -o never --device host && said "disagree about 'T': it is 4 in 'x', and 5 in 'w'"
ok test ! -e never
rows 5 && ok "$TCC" run centre.yaml -i in -o out --device host --find-nan --dump y && said "no NaN is stored"
ok "$TCC" inspect out --stats '*' && said "y: min -2, max 2" && said "z: min -4, max 4"
exits 1 "$TCC" diff centre.yaml <(sed 's/\[4, 32/[8, 32/' centre.yaml) && said "- the bucket T = 4" && said "+ the bucket T = 8"
exits 1 "$TCC" diff centre.yaml <(sed 's/f32/bf16/g' centre.yaml) && said "in the bucket T = 4:"
# The arguments take 51 GB, and so do their padded copies.
ok "$TCC" - -o /dev/null --emit ir <<< '{dims: {T: {buckets: [65536]}}, inputs: [{name: x, dtype: f32, shape: [T, 98304]}],
    nodes: [{name: y, op: neg, args: [x]}], outputs: [y]}' && said "[-Wmemory]"
ok "$TCC" check centre.yaml --runs 2 && said "in each of 2 buckets"
ok "$TCC" centre.yaml -D T=7 -o fixed.cu && exits 1 grep -q int64_t fixed.h

# Numbers that depend on a size, and look like other formulas near the last bucket. With T = 2, each row of x is 1.
cat > numbers.yaml << 'GRAPH'
dims: {T: {buckets: [4, 8190]}}
floats: {share: 1 / T}
functions: {eighths: {params: [v, n], expr: v * (n // 8) + n % 8}}
inputs: [{name: x, dtype: f32, shape: [T, 2]}]
nodes:
  - {name: ones, expr: x * 0 + 1}
  - {name: floored, expr: "eighths(ones, T + 7)"}
  - {name: decayed, expr: ones * (1 - 0.5 ** T) + share + sqrt(2 * T)}
  - {name: rounded, op: constant, dtype: bf16, value: T}
  - {name: pairs, expr: "slice(ones, dim=1, stop=1) * reshape(slice(x, dim=1, stop=1), shape=[T])"}
  - {name: spread, expr: "var(pairs, correction=2) + mean(pairs)"}
  - {name: unknown, expr: "var(x, dims=[0], correction=3)"}
outputs: [floored, decayed, rounded, spread, unknown]
GRAPH
rows 2 && ok "$TCC" run numbers.yaml -i in -o out --device host && ok "$TCC" inspect out --stats '*' &&
    said "floored: min 2, max 2" && said "decayed: min 3.25, max 3.25" && said "rounded: min 2," &&
    said "spread: min 1," && said "unknown: 0 zero, 0 NaN and 2 infinite"
ok "$TCC" - -o - <<< '{dims: {T: {buckets: [16]}, S: {buckets: [16]}}, inputs: [{name: x, dtype: f32, shape: [T + S]}],
    nodes: [{name: y, op: slice, args: [x], dim: 0, stop: 20}], outputs: [y]}' && said "from 4 to 16" && said "from 16 to 16"
# A cache as long as a small last bucket, a strided slice, and a size that the inputs give only in a product.
cat > pairs.yaml << 'GRAPH'
dims: {B: {buckets: [4]}, H: {buckets: [3]}}
mesh: [{name: d, size: 2}]
inputs: [{name: x, dtype: f32, shape: [2 * B * H, 2], sharding: [d, null]}, {name: w, dtype: f32, shape: [B, 1]}]
nodes:
  - {name: cache, op: constant, dtype: f32, value: [[1], [10], [100], [1000]]}
  - {name: odd, expr: "reshape(slice(x, dim=0, start=1, step=2), shape=[B, 2 * H])"}
  - {name: y, expr: "sum(odd * w * slice(cache, dim=0, stop=B))"}
outputs: [y]
GRAPH
rows 8 2 && ok "$TCC" run pairs.yaml -i in -o out --device host && ok "$TCC" inspect out --stats y && said "min 496,"

cat > caller.c << 'PROGRAM'
#include "centre.h"
#include "other.h"
#include <assert.h>
#include <string.h>
#include <tcc_checkpoint.h>
#include <tcc_twin.h>

static ncclComm_t worlds[3];
static float *blocks[3][33][3]; /* by rank, T and argument */

/* The blocks are exactly as large as the size asks, so the twin sees any access beyond them. */
static void run_with(centre_plan *centre, other_plan *other, int rank, int T) {
    int block = (T + 2) / 3;
    float x[22], w[32], z[22], **on_device = blocks[rank][T];
    size_t bytes[] = {8 * (size_t)block, 4 * (size_t)T, 8 * (size_t)block};
    for (int i = 0; i < 22; i++) x[i] = (float)(rank * block + i / 2);
    for (int i = 0; i < 32; i++) w[i] = 2;
    assert(!cudaMemcpy(on_device[0], x, bytes[0], cudaMemcpyHostToDevice) && !cudaMemcpy(on_device[1], w, bytes[1], cudaMemcpyHostToDevice));
    assert(!cudaMemset(on_device[2], 0, bytes[2]));
    if (centre) {
        assert(centre_run(centre, &(centre_args){on_device[0], on_device[1], on_device[2], .T = 33}, NULL) == TCC_ERROR_ARGUMENT);
        assert(strstr(tcc_last_error(), "'T' is 33"));
        assert(!centre_run(centre, &(centre_args){on_device[0], on_device[1], on_device[2], .T = T}, NULL) && !centre_wait(centre, NULL, 0));
    } else {
        assert(!other_run(other, &(other_args){on_device[0], on_device[1], on_device[2]}, NULL) && !other_wait(other, NULL, 0));
    }
    assert(!cudaMemcpy(z, on_device[2], bytes[2], cudaMemcpyDeviceToHost));
    for (int i = 0; i < 2 * block && x[i] < (float)T; i++) assert(z[i] == 2 * x[i] - (float)(T - 1));
}

static void live(int rank, void *unused) {
    centre_plan *centre, *again;
    other_plan *other;
    for (size_t T = 1; T <= 32; T++)
        for (int i = 0; i < 3; i++) assert(!cudaMalloc((void **)&blocks[rank][T][i], i == 1 ? 4 * T : (T + 2) / 3 * 8));
    assert(!centre_create(&centre, worlds[rank], unused));
    assert(!other_create(&other, worlds[rank], &(tcc_options){.size = sizeof(tcc_options), .share_with = centre}));
    for (const int *T = (const int[]){32, 1, 5, 4, 31, 0}; *T; T++) run_with(centre, NULL, rank, *T), run_with(NULL, other, rank, 7);
    centre_destroy(centre);
    assert(!centre_create(&again, worlds[rank], &(tcc_options){.size = sizeof(tcc_options), .share_with = other}));
    run_with(NULL, other, rank, 7), run_with(again, NULL, rank, 9);
    other_destroy(other), centre_destroy(again);
    for (int i = 0; i < 33 * 3; i++) cudaFree(blocks[rank][i / 3][i % 3]);
}

int main(void) {
    int64_t sizes[TCC_MAX_SIZES];
    tcc_checkpoint *stored = tcc_checkpoint_create();
    assert(tcc_checkpoint_add(stored, "in") && !tcc_checkpoint_sizes(stored, &centre_signature, sizes) && strstr(tcc_checkpoint_error(), "'T'"));
    tcc_checkpoint_destroy(stored);
    assert(!ncclCommInitAll(worlds, 3, NULL));
    tcc_twin_run_ranks(3, live, NULL);
    for (int rank = 0; rank < 3; rank++) ncclCommDestroy(worlds[rank]);
    return tcc_twin_error() != NULL;
}
PROGRAM
sed 's/name: centre/name: other/; s/{buckets.*}}/7}/' centre.yaml > other.yaml
for name in centre other; do ok "$TCC" $name.yaml -o $name.cu && ok c++ "${cflags[@]}" -fPIC -x c++ -c $name.cu; done
ok rows 4 5 && ok cc "${cflags[@]}" caller.c centre.o other.o "${libs[@]}" -o caller && ok ./caller

# Each bucket takes the strategies of a graph that is fixed at its size.
sed 's/^dims: .*/dims: {B: 1, S: {buckets: [1, 16, 128, 512, 2048, 8192]}, D: 8192, F: 28672}/' "$mlp" > mlp.yaml
strategies() { grep -o '"strategy": "[a-z_]*"'; }
for S in 8192 8 16 128 512 2048 8192; do "$TCC" mlp.yaml -D S=$S -o fixed.cu --report - | strategies; done > wanted
ok "$TCC" mlp.yaml -o mlp.cu --report report.json && ok diff wanted <(strategies < report.json)
ok grep -q kernel wanted
sed -i 's/\[1, 16.*8192\]/[1, 16, 128]/' mlp.yaml
ok "$TCC" check mlp.yaml -D D=64 -D F=128 --mesh tp=2 --target tiny --overlap peer

refused() { sed "$1" centre.yaml > bad.yaml && exits 1 "$TCC" bad.yaml -o - && said "$2"; }
refused 's/\[4, 32\]/[32, 4]/' "in rising order"
refused 's/\[T, 1\]/[32, 1]/' "a dim with buckets may have any size"
refused 's/\[T, 1\]/[T, 1], layout: [1, 0]/' "dense and row-major"
refused 's|\[T, 1\]|[T, 1 + T // 64]|' "cannot take a size at run time"
refused 's/op: mul, args: .y, w./op: clamp, args: [y], max: T/' "this float cannot depend on a size at run time"
refused 's/nodes: ./&{repeat: 1, nodes: [{name: "n{T}", op: neg, args: [x]}]}, /' "a name or a message cannot hold"
summary
