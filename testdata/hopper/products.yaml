name: products
doc: Every type and transposition of Hopper's matmul, with ragged edges. Each y has an epilogue, so that tcc multiplies.
dims: {M: 200, N: 328, K: 456}
inputs:
  - {name: a,     dtype: bf16, shape: [M, K]}
  - {name: a_t,   dtype: bf16, shape: [M, K], layout: [1, 0]}
  - {name: b,     dtype: bf16, shape: [K, N], layout: [1, 0]}
  - {name: b_t,   dtype: bf16, shape: [K, N]}
  - {name: ha,    dtype: f16,  shape: [3, 70, 72]}
  - {name: hb,    dtype: f16,  shape: [3, 72, 136]}
  - {name: odd,   dtype: bf16, shape: [131, 75], strides: [80, 1]}
  - {name: odd_b, dtype: bf16, shape: [75, 40]}
  - {name: qa,    dtype: f8e4m3, shape: [M, 912]}
  - {name: qe,    dtype: f8e5m2, shape: [M, 912]}
  - {name: qb,    dtype: f8e4m3, shape: [912, 336], layout: [1, 0]}
  - {name: one,   dtype: f32, shape: [], x-range: [0.5, 2]}
  - {name: rows,  dtype: f32, shape: [M, 1], x-range: [0.5, 2]}
  - {name: cols,  dtype: f32, shape: [1, 336], x-range: [0.5, 2]}
nodes:
  - {name: h_plain,    op: matmul, args: [a, b]}
  - {name: y_plain,    op: relu, args: [h_plain]}
  - {name: h_a_turned, op: matmul, args: [a_t, b]}
  - {name: y_a_turned, op: relu, args: [h_a_turned]}
  - {name: h_b_turned, op: matmul, args: [a, b_t]}
  - {name: y_b_turned, op: relu, args: [h_b_turned]}
  - {name: h_turned,   op: matmul, args: [a_t, b_t]}
  - {name: y_turned,   op: relu, args: [h_turned]}
  - {name: h_batched,  op: matmul, args: [ha, hb]}
  - {name: y_batched,  op: relu, args: [h_batched]}
  - {name: h_odd,      op: matmul, args: [odd, odd_b], dtype: f32}
  - {name: y_odd,      op: relu, args: [h_odd]}
  - {name: h_fp8,      op: scaled_matmul, args: [qa, qb, one, one]}
  - {name: y_fp8,      op: relu, args: [h_fp8]}
  - {name: h_by_row,   op: scaled_matmul, args: [qe, qb, rows, cols]}
  - {name: y_by_row,   op: relu, args: [h_by_row]}
outputs: [y_plain, y_a_turned, y_b_turned, y_turned, y_batched, y_odd, y_fp8, y_by_row]
