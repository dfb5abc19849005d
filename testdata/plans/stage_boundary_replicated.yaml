doc: >-
  Two pipeline stages, each a tensor-parallel MLP on its own node. A microbatch's activation crosses the network once, an eighth
  from each rank. With y1 pinned to [null, tp, null] it takes 9195 us, and the limit is 8% above.
x-at-most: {estimated_us: 9930}
x-small: {B: 4, S: 16, K: 32, N: 64}
dims: {B: 8, S: 4096, K: 8192, N: 28672}
mesh: [{name: pp, size: 2}, {name: tp, size: 8}]
pipeline: {axis: pp, microbatches: 4}
inputs:
  - {name: y0, dtype: bf16, shape: [B, S, K], microbatch_dim: 0}
  - {name: up1, dtype: bf16, shape: [N, K], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: down1, dtype: bf16, shape: [K, N], sharding: [null, tp], x-range: [-0.2, 0.2]}
  - {name: up2, dtype: bf16, shape: [N, K], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: down2, dtype: bf16, shape: [K, N], sharding: [null, tp], x-range: [-0.2, 0.2]}
nodes:
  - {name: h1, op: linear, args: [y0, up1], stage: 0}
  - {name: a1, op: silu, args: [h1]}
  - {name: y1, op: linear, args: [a1, down1]}
  - {name: h2, op: linear, args: [y1, up2], stage: 1}
  - {name: a2, op: silu, args: [h2]}
  - {name: y2, op: linear, args: [a2, down2]}
outputs:
  - {name: y2}
