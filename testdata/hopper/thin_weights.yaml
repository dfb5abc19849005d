doc: >-
  Weights that a thin matmul widens in registers. Those of each output whose name begins with y are widened in pairs, and
  those of each with z singly.
dims: {T: 4, N: 44, K: 640, G: K/128}
inputs:
  - {name: x, dtype: bf16, shape: [T, K], x-range: [-1, 1]}
  - {name: fp8, dtype: f8e4m3, shape: [N, K]}
  - {name: int8, dtype: i8, shape: [N, K]}
  - {name: bytes, dtype: u8, shape: [N, K/2]}
  - {name: words, dtype: i32, shape: [K/8, N], x-range: [-2147483648, 2147483648]}
  - {name: row_scales, dtype: bf16, shape: [N, 1], x-range: [0.01, 0.02]}
  - {name: scales, dtype: bf16, shape: [N, G, 1], x-range: [0.01, 0.02]}
  - {name: wide_scales, dtype: f32, shape: [N, G, 1], x-range: [0.01, 0.02]}
  - {name: zeros, dtype: u8, shape: [N, G, 1], x-range: [0, 16]}
  - {name: offsets, dtype: bf16, shape: [N, G, 1], x-range: [-0.1, 0.1]}
  - {name: table, dtype: bf16, shape: [16], x-range: [-0.1, 0.1]}
  - {name: x8, dtype: f8e5m2, shape: [T, K - 3], x-range: [-1, 1]}
  - {name: odd, dtype: f8e4m3, shape: [K - 3, N + 1], layout: [1, 0]}
  - {name: x_steps, dtype: f32, shape: [T, 1], x-range: [0.5, 1]}
  - {name: step, dtype: f32, shape: [], x-values: [0.125]}
nodes:
  - {name: fp8_wide, op: cast, args: [fp8], dtype: bf16}
  - {name: fp8_w, op: mul, args: [fp8_wide, row_scales]}
  - {name: y_fp8, op: linear, args: [x, fp8_w]}

  - {name: int8_groups, op: reshape, args: [int8], shape: [N, G, 128]}
  - {name: int8_wide, op: cast, args: [int8_groups], dtype: f32}
  - {name: int8_scaled, op: mul, args: [int8_wide, wide_scales]}
  - {name: int8_narrow, op: cast, args: [int8_scaled], dtype: bf16}
  - {name: int8_w, op: reshape, args: [int8_narrow], shape: [N, K]}
  - {name: z_int8, op: linear, args: [x, int8_w]}

  # Neighbours share a byte, and each group has a zero point.
  - {name: column, op: reshape, args: [bytes], shape: [N, K/2, 1]}
  - {name: low, op: bitwise_and, args: [column, 15]}
  - {name: high, op: shift_right, args: [column, 4]}
  - {name: stacked, op: concat, args: [low, high], dim: 2}
  - {name: nibbles, op: reshape, args: [stacked], shape: [N, G, 128]}
  - {name: wide_nibbles, op: cast, args: [nibbles], dtype: i32}
  - {name: wide_zeros, op: cast, args: [zeros], dtype: i32}
  - {name: centred, op: sub, args: [wide_nibbles, wide_zeros]}
  - {name: levels, op: cast, args: [centred], dtype: bf16}
  - {name: groups, op: mul, args: [levels, scales]}
  - {name: int4_w, op: reshape, args: [groups], shape: [N, K]}
  - {name: y_int4, op: linear, args: [x, int4_w]}

  # In u8 the same difference wraps.
  - {name: wrapped, op: sub, args: [nibbles, 8]}
  - {name: wrapped_levels, op: cast, args: [wrapped], dtype: bf16}
  - {name: wrapped_groups, op: mul, args: [wrapped_levels, scales]}
  - {name: wrapped_w, op: reshape, args: [wrapped_groups], shape: [N, K]}
  - {name: z_wrapped, op: linear, args: [x, wrapped_w]}

  # The halves of a group share its bytes, and are signed.
  - {name: signed, op: cast, args: [bytes], dtype: i8}
  - {name: half_groups, op: reshape, args: [signed], shape: [N, G, 64]}
  - {name: raised, op: shift_left, args: [half_groups, 4]}
  - {name: first_half, op: shift_right, args: [raised, 4]}
  - {name: second_half, op: div, args: [half_groups, 16]}
  - {name: halves, op: concat, args: [first_half, second_half], dim: 2}
  - {name: half_levels, op: cast, args: [halves], dtype: bf16}
  - {name: half_scaled, op: mul, args: [half_levels, scales]}
  - {name: half_moved, op: add, args: [half_scaled, offsets]}
  - {name: halves_w, op: reshape, args: [half_moved], shape: [N, K]}
  - {name: y_halves, op: linear, args: [x, halves_w]}

  # Eight to a word, with k the outer dim.
  - {name: shifts, op: constant, dtype: i32, value: [[0], [4], [8], [12], [16], [20], [24], [28]]}
  - {name: spaced, op: reshape, args: [words], shape: [K/8, 1, N]}
  - {name: shifted, op: shift_right, args: [spaced, shifts]}
  - {name: fields, op: bitwise_and, args: [shifted, 15]}
  - {name: field_levels, op: cast, args: [fields], dtype: bf16}
  - {name: field_centred, op: sub, args: [field_levels, 8]}
  - {name: words_w, op: reshape, args: [field_centred], shape: [K, N]}
  - {name: y_words, op: matmul, args: [x, words_w]}

  - {name: entries, op: take, args: [table, wide_nibbles]}
  - {name: table_w, op: reshape, args: [entries], shape: [N, K]}
  - {name: z_table, op: linear, args: [x, table_w]}

  - {name: z_odd, op: scaled_matmul, args: [x8, odd, x_steps, step]}
outputs: [y_fp8, z_int8, y_int4, z_wrapped, y_halves, y_words, z_table, z_odd]
