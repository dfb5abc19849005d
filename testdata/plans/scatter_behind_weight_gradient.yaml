doc: >-
  The reduce-scatter of dx hides whole behind the matmul for dw, and cutting dx's own matmul into slots only adds work. The two
  matmuls take 1227 us, and the limit is 5% above.
x-at-most: {estimated_us: 1288}
x-small: {M: 128, K: 64, N: 256}
dims: {M: 8192, K: 8192, N: 28672}
mesh: [{name: tp, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [M, K]}
  - {name: w, dtype: bf16, shape: [N, K], sharding: [tp, null]}
  - {name: dy, dtype: bf16, shape: [M, N], sharding: [null, tp]}
nodes:
  - {name: dx, op: matmul, args: [dy, w]}
  - {name: dy_t, op: transpose, args: [dy]}
  - {name: dw, op: matmul, args: [dy_t, x]}
outputs:
  - {name: dx, sharding: [tp, null]}
  - {name: dw, sharding: [tp, null]}
