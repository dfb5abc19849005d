doc: A rank has one token, so what belongs to that token looks the same for all of its rows. An expert's rank has another token's.
mesh: [{name: ep, size: 2}]
inputs:
  - {name: x, dtype: f32, shape: [2, 1, 8], sharding: [ep, null, null]}
  - {name: gain, dtype: f32, shape: [2, 1, 8], sharding: [ep, null, null]}
  - {name: chosen, dtype: i32, shape: [2, 4], sharding: [ep, null], x-range: [0, 4]}
  - {name: up, dtype: f32, shape: [4, 8, 8], sharding: [ep, null, null]}
  - {name: down, dtype: f32, shape: [4, 8, 8], sharding: [ep, null, null]}
nodes: [{name: y, expr: "grouped_matmul(grouped_matmul(x, up, chosen) * gain, down, chosen)"}]
outputs: [{name: y, sharding: [ep, null, null]}]
