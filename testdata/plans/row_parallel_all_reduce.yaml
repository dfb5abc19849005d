doc: >-
  A row-parallel linear layer with a bias and a replicated result. The all-reduce (1490 us) must not wait for the whole matmul.
  Its scatter half inside the matmul (1241 us), the sum (104 us) and a gather (749 us) would make 2094 us, and the limit is 5%
  above.
x-at-most: {estimated_us: 2199}
x-small: {M: 128, K: 64, N: 256}
dims: {M: 16384, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, N], sharding: [null, tp]}
  - {name: w, dtype: bf16, shape: [K, N], sharding: [null, tp]}
  - {name: b, dtype: bf16, shape: [K]}
nodes:
  - {name: y, op: linear, args: [x, w, b]}
outputs:
  - {name: y}
