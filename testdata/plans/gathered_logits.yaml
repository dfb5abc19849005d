doc: >-
  A column-parallel head whose logits every rank wants. Each chunk of rows leaves once it is computed. The gather takes 2951 us,
  an eighth of the matmul 175, and a pass to put the columns in order 719.
x-at-most: {estimated_us: 3900}
x-small: {M: 64, K: 64, V: 256}
dims: {M: 4096, K: 8192, V: 131072}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K]}
  - {name: w, dtype: bf16, shape: [V, K], sharding: [tp, null]}
nodes:
  - {name: logits, op: linear, args: [x, w]}
outputs:
  - {name: logits}
