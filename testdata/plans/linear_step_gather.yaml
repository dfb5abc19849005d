doc: >-
  One sequence-parallel linear layer, forward and backward. Each collective fits behind one of the three matmuls. With both
  inside their matmuls it takes 3820 us, and the limit is 2% above.
x-at-most: {estimated_us: 3900}
x-small: {M: 128, K: 64, N: 256}
dims: {M: 16384, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K], sharding: [tp, null]}
  - {name: w, dtype: bf16, shape: [N, K], sharding: [tp, null]}
  - {name: dy, dtype: bf16, shape: [M, N], sharding: [null, tp]}
nodes:
  - {name: y, op: linear, args: [x, w]}
  - {name: dx, op: grad, args: [y, x, dy]}
  - {name: dw, op: grad, args: [y, w, dy]}
outputs:
  - {name: y, sharding: [null, tp]}
  - {name: dx, sharding: [tp, null]}
  - {name: dw, sharding: [tp, null]}
