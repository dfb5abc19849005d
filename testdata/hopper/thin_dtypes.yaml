doc: Thin matmuls in f16 and f32, and in fp8 with rows that are aligned to only 8 bytes.
dims: {T: 5, N: 72, K: 1368}
inputs:
  - {name: x16, dtype: f16, shape: [T, K], x-range: [-1, 1]}
  - {name: x32, dtype: f32, shape: [T, K]}
  - {name: x8, dtype: f8e4m3, shape: [T, K]}
  - {name: w32, dtype: f32, shape: [N, K]}
  - {name: fp8, dtype: f8e4m3, shape: [K, N], layout: [1, 0]}
  - {name: int8, dtype: i8, shape: [N, K]}
  - {name: scales, dtype: f16, shape: [N, 1], x-range: [0.01, 0.02]}
  - {name: step, dtype: f32, shape: [], x-values: [0.125]}
nodes:
  - {name: levels, op: cast, args: [int8], dtype: f16}
  - {name: w16, op: mul, args: [levels, scales]}
  - {name: y_f16, op: linear, args: [x16, w16]}
  - {name: normed, op: rms_norm, args: [x32]}
  - {name: y_f32, op: linear, args: [normed, w32]}
  - {name: wide_levels, op: cast, args: [int8], dtype: f32}
  - {name: y_wide, op: einsum, args: [wide_levels, x32], spec: "nk,tk->nt"}
  - {name: y_fp8, op: scaled_matmul, args: [x8, fp8, step, step]}
outputs: [y_f16, y_f32, y_wide, y_fp8]
