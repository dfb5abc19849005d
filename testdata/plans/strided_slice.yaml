doc: Each rank keeps its own even rows.
x-at-most: {bytes_sent: 0}
x-small: {M: 64, N: 16}
dims: {M: 65536, N: 4096}
mesh: [{name: a, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, N], sharding: [a, null]}
nodes:
  - {name: slice0, op: slice, args: [x], dim: 0, step: 2}
outputs:
  - {name: slice0, sharding: [a, null]}
