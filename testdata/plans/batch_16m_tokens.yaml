doc: The logits have 2e12 elements in all, and a rank's microbatch of them 1e9.
x-small: {B: 16, S: 4, D: 8, V: 24, M: 2}
dims: {B: 2048, S: 8192, D: 8192, V: 128256, M: 256}
mesh: [{name: pp, size: 2}, {name: dp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [B, S, D], microbatch_dim: 0, sharding: [dp, null, null]}
  - {name: w, dtype: bf16, shape: [V, D]}
nodes:
  - {name: logits, op: linear, args: [x, w]}
  - {name: sum1, op: sum, args: [logits], stage: 1}
outputs:
  - {name: sum1}
pipeline: {axis: pp, microbatches: M}
