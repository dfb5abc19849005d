doc: Rows in uneven blocks stay on their ranks through a flattening and back.
x-at-most: {bytes_sent: 0}
x-small: {S: 31, D: 16}
dims: {S: 8191, D: 4096}
mesh: [{name: sp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [4, S, D], sharding: [null, sp, null]}
nodes:
  - {name: reshape0, op: reshape, args: [x], shape: [-1, D]}
  - {name: gelu1, op: gelu, args: [reshape0]}
  - {name: reshape2, op: reshape, args: [gelu1], shape: [4, S, D]}
outputs:
  - {name: reshape2, sharding: [null, sp, null]}
