doc: >-
  What a thin matmul takes along: norms before it, and gates, residuals, rotations and a cache's update after it. Each
  output whose name begins with y comes from such a launch, and none that begins with z.
dims: {B: 3, S: 1, D: 328, F: 200, H: 4, E: 32, L: 12}
inputs:
  - {name: x, dtype: bf16, shape: [B, S, D]}
  - {name: gamma, dtype: bf16, shape: [D]}
  - {name: beta, dtype: bf16, shape: [D]}
  - {name: wq, dtype: bf16, shape: [H*E, D], x-range: [-0.1, 0.1]}
  - {name: wk, dtype: bf16, shape: [2*E, D], x-range: [-0.1, 0.1]}
  - {name: wv, dtype: bf16, shape: [2*E, D], x-range: [-0.1, 0.1]}
  - {name: v_bias, dtype: bf16, shape: [2*E]}
  - {name: wo, dtype: bf16, shape: [D, H*E], x-range: [-0.1, 0.1]}
  - {name: w_gate, dtype: bf16, shape: [F, D], x-range: [-0.1, 0.1]}
  - {name: w_up, dtype: bf16, shape: [F, D], x-range: [-0.1, 0.1]}
  - {name: w_down, dtype: bf16, shape: [D, F], x-range: [-0.1, 0.1]}
  - {name: w_packed, dtype: bf16, shape: [2*F + 21, D], x-range: [-0.1, 0.1]}
  - {name: w_head, dtype: bf16, shape: [101, D], x-range: [-0.1, 0.1]}
  - {name: cos, dtype: bf16, shape: [B, 1, S, E], x-range: [-1, 1]}
  - {name: sin, dtype: bf16, shape: [B, 1, S, E], x-range: [-1, 1]}
  - {name: keys, dtype: bf16, shape: [B, 2, L, E]}
  - {name: values, dtype: bf16, shape: [B, 2, L, E]}
  - {name: places, dtype: i64, shape: [B, 1, S, 1], x-values: [-1, 3, 3, 7]}
  - {name: start, dtype: i32, shape: [], x-range: [0, 14]}
  - {name: stream, dtype: bf16, shape: [B, S, D]}
nodes:
  - {name: n, op: rms_norm, args: [x, gamma]}
  - {name: q, op: linear, args: [n, wq]}
  - {name: k, op: linear, args: [n, wk]}
  - {name: v, op: linear, args: [n, wv, v_bias]}
  - {name: q4, op: reshape, args: [q], shape: [B, S, H, E]}
  - {name: k4, op: reshape, args: [k], shape: [B, S, 2, E]}
  - {name: v4, op: reshape, args: [v], shape: [B, S, 2, E]}
  - {name: qt, op: transpose, args: [q4], perm: [0, 2, 1, 3]}
  - {name: kt, op: transpose, args: [k4], perm: [0, 2, 1, 3]}
  - {name: vt, op: transpose, args: [v4], perm: [0, 2, 1, 3]}
  # q turns by halves, and k by neighbours.
  - {name: q_low, op: slice, args: [qt], dim: 3, stop: E/2}
  - {name: q_high, op: slice, args: [qt], dim: 3, start: E/2}
  - {name: q_negated, op: neg, args: [q_high]}
  - {name: q_turned, op: concat, args: [q_negated, q_low], dim: 3}
  - {name: q_cos, op: mul, args: [qt, cos]}
  - {name: q_sin, op: mul, args: [q_turned, sin]}
  - {name: y_q, op: add, args: [q_cos, q_sin]}
  - {name: k_pairs, op: reshape, args: [kt], shape: [B, 2, S, E/2, 2]}
  - {name: k_even, op: slice, args: [k_pairs], dim: 4, stop: 1}
  - {name: k_odd, op: slice, args: [k_pairs], dim: 4, start: 1}
  - {name: k_negated, op: neg, args: [k_odd]}
  - {name: k_stacked, op: concat, args: [k_negated, k_even], dim: 4}
  - {name: k_turned, op: reshape, args: [k_stacked], shape: [B, 2, S, E]}
  - {name: k_cos, op: mul, args: [kt, cos]}
  - {name: k_sin, op: mul, args: [k_turned, sin]}
  - {name: k_rotated, op: add, args: [k_cos, k_sin]}
  - {name: y_keys, op: scatter, args: [keys, places, k_rotated], dim: 2}
  - {name: y_values, op: dynamic_update, args: [values, vt, start], dim: 2}
  - {name: attended, op: attention, args: [y_q, y_keys, y_values]}
  - {name: heads, op: transpose, args: [attended], perm: [0, 2, 1, 3]}
  - {name: merged, op: reshape, args: [heads], shape: [B, S, H*E]}
  - {name: o, op: linear, args: [merged, wo]}
  - {name: y_stream, op: add, args: [stream, o]}

  - {name: m, op: layer_norm, args: [stream, gamma, beta]}
  - {name: y_gate, op: linear, args: [m, w_gate]}
  - {name: up, op: linear, args: [m, w_up]}
  - {name: act, op: silu, args: [y_gate]}
  - {name: mix, op: mul, args: [act, up]}
  - {name: y_down, op: linear, args: [mix, w_down], dtype: f32}

  # One product holds a gate, what it multiplies, and columns that stay as they are.
  - {name: y_packed, op: linear, args: [x, w_packed]}
  - {name: first, op: slice, args: [y_packed], dim: 2, stop: F}
  - {name: second, op: slice, args: [y_packed], dim: 2, start: F + 21}
  - {name: first_act, op: gelu, args: [first]}
  - {name: y_halves, op: mul, args: [first_act, second]}

  # Two passes before the product, and after it a total, which no block has.
  - {name: scaled, op: rms_norm, args: [x]}
  - {name: peak, op: max, args: [scaled], dims: [2], keepdim: true}
  - {name: lowered, op: sub, args: [scaled, peak]}
  - {name: logits, op: linear, args: [lowered, w_head]}
  - {name: z_chances, op: softmax, args: [logits]}
outputs:
  - y_q
  - {name: y_keys, alias: keys}
  - {name: y_values, alias: values}
  - {name: y_stream, alias: stream}
  - y_gate
  - {name: y_down, layout: [2, 0, 1]}
  - y_packed
  - y_halves
  - z_chances
