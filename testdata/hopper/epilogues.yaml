name: epilogues
doc: Work that runs on a matmul's accumulators (each y), and work that cannot (each z).
dims: {B: 2, S: 68, K: 72, N: 144}
inputs:
  - {name: x,        dtype: bf16, shape: [B, S, K]}
  - {name: positive, dtype: bf16, shape: [B, S, K], x-range: [0.1, 1]}
  - {name: bias,     dtype: bf16, shape: [N]}
  - {name: residual, dtype: bf16, shape: [B, S, N]}
  - {name: weights,  dtype: f32,  shape: [B, S, 1]}
  - {name: step,     dtype: f32,  shape: [], x-range: [0.01, 0.02]}
  - {name: state,    dtype: bf16, shape: [B, S, N]}
  - {name: packed,   dtype: bf16, shape: [2*N, K], x-range: [-0.3, 0.3]}
  - {name: w1, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w2, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w3, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w4, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w5, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w6, dtype: bf16, shape: [N, K], x-range: [0.1, 0.3]}
  - {name: w7, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w8, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w9, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w10, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w11, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
  - {name: w13, dtype: bf16, shape: [N - 4, K], x-range: [-0.3, 0.3]}
  - {name: w12, dtype: bf16, shape: [N, K], x-range: [-0.3, 0.3]}
nodes:
  # A bias, an activation, a weight for each row, and a residual after them.
  - {name: h1,       op: linear, args: [x, w1, bias]}
  - {name: act,      op: gelu, args: [h1]}
  - {name: narrow,   op: cast, args: [weights], dtype: bf16}
  - {name: weighed,  op: mul, args: [act, narrow]}
  - {name: y_biased, op: add, args: [weighed, residual]}
  # A gate, whose products are kept too, as training needs.
  - {name: gate,    op: linear, args: [x, w2]}
  - {name: up,      op: linear, args: [x, w3]}
  - {name: opened,  op: silu, args: [gate]}
  - {name: y_gated, op: mul, args: [opened, up]}
  # A gate of the two halves of one product.
  - {name: both,     op: linear, args: [x, packed]}
  - {name: left,     op: slice, args: [both], dim: 2, stop: N}
  - {name: right,    op: slice, args: [both], dim: 2, start: N}
  - {name: squashed, op: sigmoid, args: [left]}
  - {name: y_packed, op: mul, args: [squashed, right]}
  # A gate into fp8, with the next step's scale.
  - {name: h4,     op: linear, args: [x, w4]}
  - {name: h5,     op: linear, args: [x, w5]}
  - {name: mix,    op: mul, args: [h4, h5]}
  - {name: wide,   op: cast, args: [mix], dtype: f32}
  - {name: size,   op: abs, args: [wide]}
  - {name: amax,   op: max, args: [size]}
  - {name: next,   op: div, args: [amax, 448]}
  - {name: scaled, op: div, args: [wide, step]}
  - {name: y_fp8,  op: cast, args: [scaled], dtype: f8e4m3}
  # Only a minimum, which the zeros past the edge must not lower.
  - {name: h6,      op: linear, args: [positive, w6]}
  - {name: y_least, op: min, args: [h6]}
  # A result of another type, whose rows are not one run.
  - {name: h7,       op: linear, args: [x, w7]}
  - {name: y_turned, op: cast, args: [h7], dtype: f32}
  - {name: h8,     op: linear, args: [x, w8]}
  - {name: y_mask, op: gt, args: [h8, 0.25]}

  - {name: h9,        op: linear, args: [x, w9]}
  - {name: z_by_rows, op: softmax, args: [h9]}
  - {name: h10,   op: linear, args: [x, w10]}
  - {name: z_sum, op: sum, args: [h10]}
  - {name: h11,       op: linear, args: [x, w11]}
  - {name: z_written, op: mul, args: [h11, state]}
  - {name: h13,      op: linear, args: [x, w13]}
  - {name: z_ragged, op: relu, args: [h13]}
  - {name: h12,       op: linear, args: [x, w12]}
  - {name: z_columns, op: relu, args: [h12]}
outputs:
  - y_biased
  - y_gated
  - gate
  - up
  - y_packed
  - y_fp8
  - next
  - y_least
  - {name: y_turned, layout: [1, 0, 2]}
  - y_mask
  - z_by_rows
  - z_sum
  - z_ragged
  - {name: z_written, alias: state}
  - {name: z_columns, layout: [0, 2, 1]}
