name: fp8_step
doc: One step of an fp8 linear layer with delayed scaling, a squared error and gradient descent. train_fp8.py runs it.
dims: {M: 256, K: 128, N: 64, HISTORY: 4}
mesh: [{name: dp, size: 2}]
inputs:
  - {name: x,          dtype: f32, shape: [M, K], sharding: [dp, null]}
  - {name: target,     dtype: f32, shape: [M, N], sharding: [dp, null]}
  - {name: w,          dtype: f32, shape: [N, K], sharding: [dp, null]}
  - {name: rate,       dtype: f32, shape: []}
  - {name: x_history,  dtype: f32, shape: [HISTORY], x-range: [3, 5]}
  - {name: w_history,  dtype: f32, shape: [HISTORY], x-range: [3, 5]}
  - {name: dy_history, dtype: f32, shape: [HISTORY], x-range: [0.01, 0.02]}
nodes:
  # A scale takes the largest value of the last few steps to the largest of the fp8 dtype.
  - {name: x_seen,    op: max, args: [x_history]}
  - {name: x_step,    op: div, args: [x_seen, 448]}
  - {name: x_scaled,  op: div, args: [x, x_step]}
  - {name: x_q,       op: cast, args: [x_scaled], dtype: f8e4m3}
  - {name: w_seen,    op: max, args: [w_history]}
  - {name: w_step,    op: div, args: [w_seen, 448]}
  - {name: w_scaled,  op: div, args: [w, w_step]}
  - {name: w_q,       op: cast, args: [w_scaled], dtype: f8e4m3}
  - {name: w_t,       op: transpose, args: [w_q]}
  - {name: y,         op: scaled_matmul, args: [x_q, w_t, x_step, w_step], dtype: f32}
  - {name: error,     op: sub, args: [y, target]}
  - {name: square,    op: mul, args: [error, error]}
  - {name: loss,      op: mean, args: [square]}

  # fp8 values have no gradient, so the layer's own backward pass is written out.
  - {name: dy,        op: grad, args: [loss, y]}
  - {name: dy_seen,   op: max, args: [dy_history]}
  - {name: dy_step,   op: div, args: [dy_seen, 57344]}
  - {name: dy_scaled, op: div, args: [dy, dy_step]}
  - {name: dy_q,      op: cast, args: [dy_scaled], dtype: f8e5m2}
  - {name: dy_t,      op: transpose, args: [dy_q]}
  - {name: dx,        op: scaled_matmul, args: [dy_q, w_q, dy_step, w_step], dtype: f32}
  - {name: dw,        op: scaled_matmul, args: [dy_t, x_q, dy_step, x_step], dtype: f32}
  - {name: change,    op: mul, args: [dw, rate]}
  - {name: w_next,    op: sub, args: [w, change]}

  # Each history forgets its oldest entry, and gains this step's largest value.
  - {name: x_abs,     op: abs, args: [x]}
  - {name: x_amax,    op: max, args: [x_abs]}
  - {name: x_new,     op: reshape, args: [x_amax], shape: [1]}
  - {name: x_kept,    op: slice, args: [x_history], dim: 0, start: 1}
  - {name: x_next,    op: concat, args: [x_kept, x_new], dim: 0}
  - {name: w_abs,     op: abs, args: [w]}
  - {name: w_amax,    op: max, args: [w_abs]}
  - {name: w_new,     op: reshape, args: [w_amax], shape: [1]}
  - {name: w_kept,    op: slice, args: [w_history], dim: 0, start: 1}
  - {name: w_later,   op: concat, args: [w_kept, w_new], dim: 0}
  - {name: dy_abs,    op: abs, args: [dy]}
  - {name: dy_amax,   op: max, args: [dy_abs]}
  - {name: dy_new,    op: reshape, args: [dy_amax], shape: [1]}
  - {name: dy_kept,   op: slice, args: [dy_history], dim: 0, start: 1}
  - {name: dy_next,   op: concat, args: [dy_kept, dy_new], dim: 0}
outputs:
  - loss
  - {name: dx, sharding: [dp, null]}
  - {name: w.next,          value: w_next,  alias: w}
  - {name: x_history.next,  value: x_next,  alias: x_history}
  - {name: w_history.next,  value: w_later, alias: w_history}
  - {name: dy_history.next, value: dy_next, alias: dy_history}
