doc: A packed gate and up weight. Only x is gathered and the result scattered, which sends 235 MB.
x-at-most: {bytes_sent: 238000000}
x-small: {M: 128, K: 64, N: 128}
dims: {M: 8192, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K], sharding: [tp, null]}
  - {name: w, dtype: bf16, shape: [2, N, K], sharding: [null, tp, null]}
  - {name: d, dtype: bf16, shape: [K, N], sharding: [null, tp]}
nodes:
  - {name: reshape0, op: reshape, args: [w], shape: [2*N, K]}
  - {name: linear1, op: linear, args: [x, reshape0]}
  - {name: slice2, op: slice, args: [linear1], dim: 1, stop: N}
  - {name: silu3, op: silu, args: [slice2]}
  - {name: slice4, op: slice, args: [linear1], dim: 1, start: N}
  - {name: mul5, op: mul, args: [silu3, slice4]}
  - {name: linear6, op: linear, args: [mul5, d]}
outputs:
  - {name: linear6, sharding: [tp, null]}
