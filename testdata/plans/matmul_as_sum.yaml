doc: A matmul written as a broadcast product and a sum. The limit is twice the bytes of its operands and result.
x-at-most: {moved: 201400000}
x-small: {M: 48, K: 64, N: 40}
dims: {M: 4096, K: 4096, N: 4096}
inputs:
  - {name: a, dtype: bf16, shape: [M, 1, K]}
  - {name: b, dtype: bf16, shape: [1, N, K]}
nodes:
  - {name: products, op: mul, args: [a, b]}
  - {name: y, op: sum, args: [products], dims: [2]}
outputs:
  - {name: y}
