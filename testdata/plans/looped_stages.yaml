doc: >-
  Eight layers on four ranks, dealt round twice, as in an interleaved 1F1B schedule. Two adjacent layers a rank take 103 ms, and
  the looped order must not be slower.
x-at-most: {estimated_us: 103000}
x-small: {M: 16, K: 16}
dims: {M: 65536, K: 8192}
mesh: [{name: pp, size: 4}]
pipeline: {axis: pp, microbatches: 8}
inputs:
  - {name: a0, dtype: bf16, shape: [M, K], microbatch_dim: 0}
  - {name: w1, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w2, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w3, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w4, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w5, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w6, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w7, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
  - {name: w8, dtype: bf16, shape: [K, K], x-range: [-0.4, 0.4]}
nodes:
  - {name: h1, op: linear, args: [a0, w1], stage: 0}
  - {name: a1, op: tanh, args: [h1]}
  - {name: h2, op: linear, args: [a1, w2], stage: 1}
  - {name: a2, op: tanh, args: [h2]}
  - {name: h3, op: linear, args: [a2, w3], stage: 2}
  - {name: a3, op: tanh, args: [h3]}
  - {name: h4, op: linear, args: [a3, w4], stage: 3}
  - {name: a4, op: tanh, args: [h4]}
  - {name: h5, op: linear, args: [a4, w5], stage: 0}
  - {name: a5, op: tanh, args: [h5]}
  - {name: h6, op: linear, args: [a5, w6], stage: 1}
  - {name: a6, op: tanh, args: [h6]}
  - {name: h7, op: linear, args: [a6, w7], stage: 2}
  - {name: a7, op: tanh, args: [h7]}
  - {name: h8, op: linear, args: [a7, w8], stage: 3}
  - {name: a8, op: tanh, args: [h8]}
  - {name: wide, op: cast, args: [a8], dtype: f32}
  - {name: loss, op: sum, args: [wide]}
  - {name: dw1, op: grad, args: [loss, w1]}
  - {name: dw2, op: grad, args: [loss, w2]}
  - {name: dw3, op: grad, args: [loss, w3]}
  - {name: dw4, op: grad, args: [loss, w4]}
  - {name: dw5, op: grad, args: [loss, w5]}
  - {name: dw6, op: grad, args: [loss, w6]}
  - {name: dw7, op: grad, args: [loss, w7]}
  - {name: dw8, op: grad, args: [loss, w8]}
outputs:
  - {name: loss}
  - {name: dw1}
  - {name: dw2}
  - {name: dw3}
  - {name: dw4}
  - {name: dw5}
  - {name: dw6}
  - {name: dw7}
  - {name: dw8}
