doc: A loss that divides by a count of the labels, which each microbatch's gradient needs.
mesh: [{name: pp, size: 2}]
pipeline: {axis: pp, microbatches: 2}
inputs:
  - {name: x, dtype: f32, shape: [4, 8], microbatch_dim: 0}
  - {name: labels, dtype: i64, shape: [4], microbatch_dim: 0}
  - {name: w, dtype: f32, shape: [8, 8]}
nodes:
  - {name: logits, op: linear, args: [x, w]}
  - {name: rows, op: cross_entropy, args: [logits, labels], stage: 1}
  - {name: total, op: sum, args: [rows]}
  - {name: valid, op: ge, args: [labels, 0]}
  - {name: ones, op: cast, args: [valid], dtype: f32}
  - {name: count, op: sum, args: [ones]}
  - {name: loss, op: div, args: [total, count]}
  - {name: dw, op: grad, args: [loss, w]}
outputs: [loss, dw]
