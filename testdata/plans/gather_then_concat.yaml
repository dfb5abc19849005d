doc: >-
  A gather along the sequence, as traced programs spell it: a gather along dim 0, a slice for each member, and a concat along
  dim 1. Nothing is copied, and it runs inside the matmul (2455 us), with about 100 us of the gather's 644 showing. The limit is
  5% above.
x-at-most: {kernel_bytes: 0, estimated_us: 2683}
x-small: {B: 2, S: 32, K: 64, N: 128}
dims: {B: 8, S: 2048, K: 8192, N: 28672}
mesh: [{name: tp, size: 4}]
mode: manual
inputs:
  - {name: x, dtype: bf16, shape: [B, S, K], sharding: [null, tp, null]}
  - {name: w, dtype: bf16, shape: [K, N], sharding: [null, tp]}
nodes:
  - {name: stacked, op: all_gather, args: [x], axes: [tp], dim: 0}
  - {name: part0, op: slice, args: [stacked], dim: 0, start: 0*B, stop: 1*B}
  - {name: part1, op: slice, args: [stacked], dim: 0, start: 1*B, stop: 2*B}
  - {name: part2, op: slice, args: [stacked], dim: 0, start: 2*B, stop: 3*B}
  - {name: part3, op: slice, args: [stacked], dim: 0, start: 3*B, stop: 4*B}
  - {name: whole, op: concat, args: [part0, part1, part2, part3], dim: 1}
  - {name: y, op: matmul, args: [whole, w]}
outputs:
  - {name: y, sharding: [null, null, tp]}
