name: collectives
doc: Gathers and scatters inside Hopper's matmul, for --overlap kernel. No slot is a whole number of tiles.
dims: {B: 2, S: 76*tp, D: 272, F: 144*tp, K: tp + 1}
mesh: [{name: tp, size: 3}]
inputs:
  - {name: x,      dtype: bf16, shape: [B, S, D], sharding: [null, tp, null]}
  - {name: w_gate, dtype: bf16, shape: [F, D], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: w_up,   dtype: bf16, shape: [F, D], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: w_side, dtype: bf16, shape: [D, F], sharding: [null, tp], x-range: [-0.2, 0.2]}
  - {name: b_side, dtype: bf16, shape: [F], sharding: [tp]}
  - {name: w_down, dtype: bf16, shape: [D, F], sharding: [null, tp], x-range: [-0.2, 0.2]}
  - {name: rows,   dtype: f8e4m3, shape: [68*tp, D], sharding: [tp, null]}
  - {name: steps,  dtype: f32, shape: [68*tp, 1], sharding: [tp, null], x-range: [0.5, 2]}
  - {name: wq,     dtype: f8e4m3, shape: [D, F], sharding: [null, tp], layout: [1, 0]}
  - {name: wq_steps, dtype: f32, shape: [1, F], sharding: [null, tp], x-range: [0.5, 2]}
  - {name: tokens, dtype: f16, shape: [40*tp, D], sharding: [tp, null]}
  - {name: table,  dtype: f16, shape: [24*tp, D], sharding: [tp, null]}
  - {name: few,    dtype: bf16, shape: [2*tp, K], sharding: [null, tp], strides: [72, 1]}
  - {name: deep,   dtype: bf16, shape: [K, 8], sharding: [tp, null]}
nodes:
  # A gate on one gather, a third matmul that only waits, and a scatter.
  - {name: gate,   op: linear, args: [x, w_gate]}
  - {name: up,     op: linear, args: [x, w_up]}
  - {name: act,    op: relu, args: [gate]}
  - {name: mix,    op: mul, args: [act, up]}
  - {name: down,   op: linear, args: [mix, w_down]}
  - {name: wide,   op: matmul, args: [x, w_side]}
  - {name: side,   op: add, args: [wide, b_side]}
  - {name: y_side, op: relu, args: [side]}
  # Scales that travel with their rows.
  - {name: y_fp8, op: scaled_matmul, args: [rows, wq, steps, wq_steps]}
  # The right operand is gathered.
  - {name: whole,   op: reshape, args: [table], shape: [24*tp, D], sharding: [null, null]}
  - {name: y_table, op: linear, args: [tokens, whole]}
  # The contracted dim is uneven, and the last rank has none of it.
  - {name: y_uneven, op: matmul, args: [few, deep]}
outputs:
  - {name: down,     sharding: [null, tp, null]}
  - {name: y_side,   sharding: [null, null, tp]}
  - {name: y_fp8,    sharding: [null, tp]}
  - {name: y_table,  sharding: [tp, null]}
  - {name: y_uneven, sharding: [tp, null]}
