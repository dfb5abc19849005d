doc: >-
  An fp8 weight gradient, whose x is cast where it lies and gathered along the contracted dim. The cast writes its block
  transposed (50.3 MB, 20 us), so that the gather runs inside the matmul (769 us). The limits are 5% above.
x-at-most: {kernel_bytes: 52900000, estimated_us: 827}
x-small: {M: 128, K: 64, N: 256}
dims: {M: 16384, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K], sharding: [tp, null]}
  - {name: dy_t, dtype: f8e5m2, shape: [N, M], sharding: [tp, null]}
  - {name: step, dtype: f32, shape: [], x-values: [0.03125]}
nodes:
  - {name: x_f32, op: cast, args: [x], dtype: f32}
  - {name: x_scaled, op: div, args: [x_f32, step]}
  - {name: x_q, op: cast, args: [x_scaled], dtype: f8e4m3}
  - {name: dw, op: scaled_matmul, args: [dy_t, x_q, step, step]}
outputs:
  - {name: dw, sharding: [tp, null]}
