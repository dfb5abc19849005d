doc: A gathered operand whose innermost dim is its matmul's batch. With no overlap it takes 950 us.
x-at-most: {estimated_us: 950}
x-small: {N: 32, C: 16}
dims: {N: 1024, C: 128}
mesh: [{name: a, size: 8}]
inputs:
  - {name: z, dtype: bf16, shape: [N, N, C], sharding: [a, null, null]}
  - {name: wa, dtype: bf16, shape: [C, C]}
  - {name: wb, dtype: bf16, shape: [C, C]}
  - {name: wo, dtype: bf16, shape: [C, C]}
nodes:
  - {name: linear0, op: linear, args: [z, wa]}
  - {name: linear1, op: linear, args: [z, wb]}
  - {name: einsum2, op: einsum, args: [linear0, linear1], spec: "ikc,jkc->ijc"}
  - {name: layer_norm3, op: layer_norm, args: [einsum2]}
  - {name: linear4, op: linear, args: [layer_norm3, wo]}
outputs:
  - {name: linear4, sharding: [a, null, null]}
