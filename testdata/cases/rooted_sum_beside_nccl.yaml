doc: The root of a reduction over peers has a large kernel and the others a small one, yet all must wait for each other alike.
mode: manual
mesh: [{name: a, size: 2}, {name: b, size: 2}]
inputs:
  - {name: v0, dtype: bf16, shape: [8, 96, 96], sharding: [[a, b], null, null]}
  - {name: v2, dtype: bf16, shape: [384, 1, 192], sharding: [[a, b], null, null]}
nodes:
  - {name: v1, op: all_to_all, split_dim: 0, concat_dim: 2, args: [v0], groups: [[3, 0], [1, 2]]}
  - {name: v3, op: einsum, args: [v1, v2], spec: 'abc,zac->zab'}
  - {name: v4, op: reduce, root: 1, reduce: sum, args: [v3], axes: [a]}
outputs:
  - {name: y4, value: v4, sharding: [[a, b], null, null]}
