doc: Products with scales by blocks, as DeepSeek-V3 and torchao have them, dense and for experts.
dims: {T: 12, K: 256, N: 256, E: 4, B: 128}
mesh: [{name: ep, size: 2}]
inputs:
  - {name: x, dtype: f8e4m3, shape: [T, K], sharding: [ep, null]}
  - {name: x_step, dtype: f32, shape: [T, K / B], sharding: [ep, null], x-range: [0.02, 0.2]}
  - {name: w, dtype: f8e4m3, shape: [N, K]}
  - {name: w_step, dtype: f32, shape: [N / B, K / B], x-range: [0.02, 0.2]}
  - {name: column_step, dtype: f32, shape: [K / B, N], x-range: [0.02, 0.2]}
  - {name: chosen, dtype: i32, shape: [T, 2], sharding: [ep, null], x-range: [0, 3]}
  - {name: experts, dtype: f8e4m3, shape: [E, N, K], sharding: [ep, null, null]}
  - {name: expert_step, dtype: f32, shape: [E, N / B, K / B], sharding: [ep, null, null], x-range: [0.02, 0.2]}
nodes:
  - {name: by_squares, expr: "scaled_matmul(x, transpose(w), x_step, transpose(w_step))"}
  - {name: by_columns, expr: "scaled_matmul(x, transpose(w), x_step, column_step, dtype=f32)"}
  - {name: batched, expr: "scaled_matmul(x, transpose(experts), x_step, transpose(expert_step))"}
  - name: both
    expr: grouped_matmul(reshape(x, shape=[T, 1, K]), transpose(experts), chosen, reshape(x_step, shape=[T, 1, K / B]), transpose(expert_step))
  - {name: gated, expr: "relu(slice(both, dim=2, stop=N / 2)) * slice(both, dim=2, start=N / 2)"}
outputs:
  - {name: by_squares, sharding: [ep, null]}
  - {name: by_columns, sharding: [ep, null]}
  - {name: batched, sharding: [ep, null, null]}
  - {name: gated, sharding: [ep, null, null]}
