doc: Each microbatch updates a base that is the same for all. An update in place must not see those of earlier ones.
mesh: [{name: pp, size: 2}]
pipeline: {axis: pp, microbatches: 3}
inputs:
  - {name: tokens, dtype: i32, shape: [6, 4], microbatch_dim: 0, x-range: [0, 10]}
  - {name: table, dtype: f32, shape: [10, 8]}
  - {name: w, dtype: f32, shape: [8, 8]}
  - {name: offset, dtype: f32, shape: [4, 8]}
nodes:
  - {name: x, op: take, args: [table, tokens]}
  - {name: shift, op: tanh, args: [offset], stage: 1}
  - {name: h, op: linear, args: [x, w]}
  - {name: y, op: add, args: [h, shift]}
  - {name: square, op: mul, args: [y, y]}
  - {name: loss, op: mean, args: [square]}
  - {name: dtable, op: grad, args: [loss, table]}
outputs: [loss, dtable]
