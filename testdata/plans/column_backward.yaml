doc: >-
  The backward pass of a sequence-parallel, column-parallel linear layer, written by hand. Gathering x for dw and reduce-
  scattering dx send 469.8 MB. Neither dy nor dw travels.
x-at-most: {bytes_sent: 474500000}
x-small: {M: 128, K: 64, N: 256}
dims: {M: 16384, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K], sharding: [tp, null]}
  - {name: w, dtype: bf16, shape: [N, K], sharding: [tp, null]}
  - {name: dy, dtype: bf16, shape: [M, N], sharding: [null, tp]}
nodes:
  - {name: dx, op: matmul, args: [dy, w]}
  - {name: dy_t, op: transpose, args: [dy]}
  - {name: dw, op: matmul, args: [dy_t, x]}
outputs:
  - {name: dx, sharding: [tp, null]}
  - {name: dw, sharding: [tp, null]}
