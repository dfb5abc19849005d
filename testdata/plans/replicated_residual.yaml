doc: >-
  Three tensor-parallel MLPs in a prefill, with a replicated input and output. Between them the residual is sharded by tokens,
  so that each all-reduce is a scatter and a gather inside the matmuls on either side. With r1 pinned so it takes 4476 us, and
  the limit is 5% above.
x-at-most: {estimated_us: 4700}
x-small: {M: 128, K: 64, N: 256}
dims: {M: 8192, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: r0, dtype: bf16, shape: [M, K]}
  - {name: up1, dtype: bf16, shape: [N, K], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: down1, dtype: bf16, shape: [K, N], sharding: [null, tp], x-range: [-0.2, 0.2]}
  - {name: up2, dtype: bf16, shape: [N, K], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: down2, dtype: bf16, shape: [K, N], sharding: [null, tp], x-range: [-0.2, 0.2]}
  - {name: up3, dtype: bf16, shape: [N, K], sharding: [tp, null], x-range: [-0.2, 0.2]}
  - {name: down3, dtype: bf16, shape: [K, N], sharding: [null, tp], x-range: [-0.2, 0.2]}
nodes:
  - {name: n1, op: rms_norm, args: [r0]}
  - {name: h1, op: linear, args: [n1, up1]}
  - {name: a1, op: silu, args: [h1]}
  - {name: y1, op: linear, args: [a1, down1]}
  - {name: r1, op: add, args: [r0, y1]}
  - {name: n2, op: rms_norm, args: [r1]}
  - {name: h2, op: linear, args: [n2, up2]}
  - {name: a2, op: silu, args: [h2]}
  - {name: y2, op: linear, args: [a2, down2]}
  - {name: r2, op: add, args: [r1, y2]}
  - {name: n3, op: rms_norm, args: [r2]}
  - {name: h3, op: linear, args: [n3, up3]}
  - {name: a3, op: silu, args: [h3]}
  - {name: y3, op: linear, args: [a3, down3]}
  - {name: r3, op: add, args: [r2, y3]}
outputs:
  - {name: r3}
