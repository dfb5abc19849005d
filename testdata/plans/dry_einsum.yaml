doc: A matmul of 12,291 tiny batches that interleave in memory, which a dry run must not take one by one.
x-small: {A: 16, C: 33}
dims: {A: 128, C: 4097}
mesh: [{name: a, size: 4}]
inputs:
  - {name: x, dtype: f32, shape: [A, 3, C]}
  - {name: w, dtype: f32, shape: [C, 3, 3], sharding: [null, a, null]}
nodes:
  - {name: einsum0, op: einsum, args: [x, w], spec: "abc,czb->azbc", sharding: [null, null, null, null]}
outputs:
  - {name: einsum0}
