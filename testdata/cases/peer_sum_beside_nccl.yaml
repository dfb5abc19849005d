doc: With --target tiny --overlap kernel, an all-reduce over peers fills the SMs while an all-to-all has yet to start.
mesh: [{name: a, size: 2}, {name: b, size: 2}]
inputs:
  - {name: v0, dtype: bf16, shape: [3, 48, 48], sharding: [null, [b, a], null]}
  - {name: v1, dtype: i32, shape: [48], x-range: [-1, 49]}
  - {name: v3, dtype: bf16, shape: [96, 48]}
  - {name: v4, dtype: bf16, shape: [96]}
  - {name: v6, dtype: f32, shape: [3, 96, 96], sharding: [[a], [b], null]}
nodes:
  - {name: v2, op: index_add, args: [v0, v1, v0], dim: 1}
  - {name: v5, op: linear, args: [v2, v3, v4], dtype: f32}
  - {name: v7, op: matmul, args: [v5, v6]}
outputs:
  - {name: y5, value: v5, sharding: [[b], [a], null]}
  - {name: y7, value: v7}
