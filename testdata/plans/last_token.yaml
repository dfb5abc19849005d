doc: Only the last token's logits are wanted, so only 4 rows are gathered and multiplied.
x-at-most: {bytes_sent: 1000000, flops: 20000000000}
x-small: {S: 32, D: 16, V: 40}
dims: {S: 8192, D: 8192, V: 128256}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [4, S, D], sharding: [null, tp, null]}
  - {name: w, dtype: bf16, shape: [V, D], sharding: [tp, null]}
nodes:
  - {name: rms_norm0, op: rms_norm, args: [x]}
  - {name: linear1, op: linear, args: [rms_norm0, w]}
  - {name: slice2, op: slice, args: [linear1], dim: 1, start: -1}
  - {name: argmax3, op: argmax, args: [slice2], dim: -1}
outputs:
  - {name: argmax3}
