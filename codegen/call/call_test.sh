#!/bin/bash
# Calls of a user's kernels, on the twin: with the kernels linked, and with their equivalents.
. scripts/testing.sh
example=$PWD/examples/own_kernel
cd "$work" || exit 1
check() { ok "$TCC" check --device host "$@"; }

check "$example.yaml" && said "equivalents run in place"
check "$example.yaml" --link "$example.cu" --overlap peer --replay --runs 2
check "$example.yaml" --link "$example.cu" -D T=7 -D F=30
ok "$TCC" "$example.yaml" -D T=8192 -D D=8192 -D F=28672 --report report.json -o kernels.cu
ok grep -q '"kind": "call", "name": "squared_gate"' report.json
ok test "$(grep -c '"kind": "collective_matmul"' report.json)" = 2
sed 's/numbers: \[0.5\]/numbers: [0.6]/' "$example.yaml" > wrong.yaml
exits 1 "$TCC" check wrong.yaml --device host --link "$example.cu" && said "'y' differs from the reference"
exits 1 "$TCC" run "$example.yaml" --link wrong.yaml -o wrong.yaml && said "a file to link"

# Two results, one of them a sum over a sharded factor, and a workspace.
cat > moments.cu << 'END'
#include <tcc_device.cuh>
#include <tcc_runtime.h>
static __global__ void kernel(const float *x, float *cubes, float *sums, float *scratch, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c++) {
        scratch[c] = 0;
        for (int64_t i = c; i < rows * columns; i += columns) cubes[i] = x[i] * x[i] * x[i], scratch[c] += expf(x[i]);
        sums[c] = scratch[c];
    }
}
extern "C" int exp10_(const tcc_call *call) {
    const void *arguments[] = {call->operands, call->results, call->results + 1, &call->workspace, call->sizes, call->sizes + 1};
    cudaLaunchConfig_t config = {{1, 1, 1}, {1, 1, 1}, 0, call->stream};
    return call->numbers[0] ? cudaErrorInvalidValue : cudaLaunchKernelExC(&config, TCC_KERNEL(kernel), (void **)arguments);
}
END
cat > moments.yaml << 'END'
dims: {R: 8, C: 5}
floats: {fails: 0}
mesh: [{name: a, size: 2}, {name: b, size: 2}]
inputs: [{name: x, dtype: f32, shape: [C, R], sharding: [b, a]}]
nodes:
  - {name: t, op: transpose, args: [x], perm: [1, 0]}
  - name: first
    op: call
    args: [t]
    kernel:
      symbol: exp10_
      factors: [r, c]
      sharded: [r, c]
      operands: [{dtype: f32, shape: [r, c]}]
      results: [{dtype: f32, shape: [r, c]}, {dtype: f32, shape: [c], summed: true}]
      workspace: {dtype: f32, shape: [c]}
      numbers: [fails]
  - {name: cubes, expr: "equivalent(first, t * t * t)"}
  - {name: sums, expr: "equivalent(call_result(first, index=1), sum(exp(t), dims=[0]))"}
  - {name: dx, expr: "grad(sum(cubes * sums), x)"}
outputs: [{name: cubes, sharding: [a, b]}, {name: sums, sharding: [b]}, {name: dx, alias: x}]
END
check moments.yaml --link moments.cu --report report.json
ok test "$(grep -c '"kind": "call"' report.json)" = 1
ok "$TCC" moments.yaml --emit spmd -o spmd.yaml && ok "$TCC" spmd.yaml -o spmd.cu
exits 1 "$TCC" check moments.yaml --device host --link moments.cu -D fails=1 && said "the graph's own kernel"
exits 1 "$TCC" moments.yaml -D R=7 -o uneven.cu && said "sums over 'r', whose 7 elements would be cut unevenly"
sed '/^mesh/c\mesh: [{name: a, size: 1}, {name: b, size: 1}, {name: p, size: 1}]\npipeline: {axis: p, microbatches: 2}
     s/sharding: \[b, a\]/microbatch_dim: 1/; s/, {name: dx.*/]/; /name: dx/d' moments.yaml > microbatches.yaml
check microbatches.yaml --link moments.cu
sed 's/sharding: \[b, a\]}/sharding: [a, b]}/; s/shape: \[C, R\]/shape: [R, C]/; s/perm: \[1, 0\]/perm: [0, 1]/
     s/^outputs.*/outputs: [{name: cubes, alias: x}]/' moments.yaml > in_place.yaml
check in_place.yaml --link moments.cu -D C=4

refused() { sed "$1" moments.yaml > bad.yaml && exits 1 "$TCC" check bad.yaml --device host && said "$2"; }
refused 's/, summed: true//' "lacks the sharded factor 'r'"
refused 's/operands: \[{dtype: f32/operands: [{dtype: f16/' "exp10_ takes f16 of 2 dims, but 't' is f32[8, 5]"
refused 's/symbol: exp10_/symbol: "f(); g"/' "a symbol is a C identifier"
refused 's/index=1/index=2/' "exp10_ has no result 2"
refused 's/call_result(first/call_result(t/' "'t' is not a call"
refused 's/equivalent(first, t \* t \* t)/first/' "a call has no gradient of its own"
refused 's/equivalent(first, t \* t \* t)/stop_gradient(first)/' "give it an equivalent, or to run it, pass its file to --link"

# A given gradient, which is not the true one: 2 x for the cubes.
cat > given.yaml << 'END'
nodes:
  - {name: x, op: constant, dtype: f32, value: [1, 2, 3]}
  - {name: plain, expr: x * x * x}
  - {name: d, expr: result_gradient(plain)}
  - {name: y, expr: "with_gradient(plain, d, x, 2 * x * d)"}
  - {name: dx, expr: "grad(sum(5 * y), x)"}
  - {name: ddx, expr: "grad(sum(dx), x)"}
outputs: [y, dx, ddx]
END
ok "$TCC" run given.yaml -o given.safetensors --device host
ok "$TCC" inspect given.safetensors --stats '*' && said "y: min 1, max 27" && said "dx: min 10, max 30" && said "ddx: min 10, max 10"
summary
