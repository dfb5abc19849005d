doc: >-
  Row-wise fp8 scales with 2049 tokens a rank, so that a slot's scales do not end on 16 bytes. With 2052 tokens a rank it takes
  807 us, and the limit is 5% above.
x-at-most: {estimated_us: 847}
x-small: {M: 136, K: 64, N: 256}
dims: {M: 16392, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K], sharding: [tp, null]}
  - {name: w, dtype: f8e4m3, shape: [K, N], sharding: [null, tp], layout: [1, 0]}
  - {name: w_step, dtype: f32, shape: [1, N], sharding: [null, tp], x-range: [0.05, 0.1]}
nodes:
  - {name: x_f32, op: cast, args: [x], dtype: f32}
  - {name: x_abs, op: abs, args: [x_f32]}
  - {name: x_amax, op: max, args: [x_abs], dims: [1], keepdim: true}
  - {name: x_step, op: div, args: [x_amax, 448]}
  - {name: x_scaled, op: div, args: [x_f32, x_step]}
  - {name: x_q, op: cast, args: [x_scaled], dtype: f8e4m3}
  - {name: y, op: scaled_matmul, args: [x_q, w, x_step, w_step]}
outputs:
  - {name: y, sharding: [null, tp]}
