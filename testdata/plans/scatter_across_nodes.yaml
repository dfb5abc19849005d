doc: >-
  A row-parallel matmul on two nodes of eight GPUs. It reduce-scatters within each node inside the matmul (413 us, and 41 for
  the sum), and then sends only 6.3 MB between the nodes (160 us). The limit is a quarter more.
x-at-most: {estimated_us: 770}
x-small: {M: 64, K: 256, N: 32}
dims: {M: 4096, K: 49152, N: 12288}
mesh: [{name: tp, size: 16}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K], sharding: [null, tp]}
  - {name: w, dtype: bf16, shape: [N, K], sharding: [null, tp]}
nodes:
  - {name: y, op: linear, args: [x, w]}
outputs:
  - {name: y, sharding: [tp, null]}
