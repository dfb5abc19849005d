doc: 8-bit integers wrap after every op, and a rank with nothing but padding adds nothing to their totals.
mesh: [{name: t, size: 4}]
inputs:
  - {name: s, dtype: i8, shape: [3, 48], sharding: [t, null]}
  - {name: u, dtype: uint8, shape: [3, 48], sharding: [t, null]}
  - {name: x, dtype: f32, shape: [48], x-values: [-1000.5, -128.9, -0.9, 127.9, 255.9, 256, .nan, .inf]}
  - {name: count, dtype: i64, shape: [48], x-values: [-1, 0, 5, 31, 32, 63, 64, 4294967296]}
  - {name: long, dtype: i64, shape: [48], x-range: [-1.0e18, 1.0e18]}
nodes:
  - {name: low, op: bitwise_and, args: [u, 15]}
  - {name: below, op: sub, args: [low, 8]}
  - {name: wrapped, op: cast, args: [below], dtype: f32}
  - {name: raised, op: shift_left, args: [s, 4]}
  - {name: signed_low, op: shift_right, args: [raised, 4]}
  - {name: flipped, op: bitwise_not, args: [u]}
  - {name: halved, op: div, args: [flipped, 2]}
  - {name: as_signed, op: cast, args: [u], dtype: i8}
  - {name: either, op: bitwise_xor, args: [s, as_signed]}
  - {name: negative, op: bitwise_or, args: [either, -128]}
  - {name: greatest, op: max, args: [negative], dims: [0]}
  - {name: least, op: min, args: [u], dims: [0]}
  - {name: place, op: argmax, args: [negative], dim: 0}
  - {name: sums, op: sum, args: [s], dims: [1]}
  - {name: wide_sums, op: cast, args: [sums], dtype: i32}
  - {name: total, op: sum, args: [u]}
  - {name: saturated_s, op: cast, args: [x], dtype: i8}
  - {name: saturated_u, op: cast, args: [x], dtype: u8}
  - {name: left, op: shift_left, args: [long, count]}
  - {name: right, op: shift_right, args: [long, count]}
  - {name: numbers, op: iota, shape: [300], dim: 0, dtype: i8}
  - {name: numbered, op: cast, args: [numbers], dtype: f32}
outputs: [wrapped, signed_low, halved, greatest, least, place, wide_sums, total, saturated_s, saturated_u, left, right, numbered]
