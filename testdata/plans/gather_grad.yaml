doc: The gradient of a gather of rows is zeros, with each row of dy added once.
x-at-most: {moved: 1700000000}
x-small: {S: 24, P: 12, D: 16}
dims: {S: 8192, P: 4096, D: 4096}
inputs:
  - {name: x, dtype: bf16, shape: [8, S, D]}
  - {name: ids, dtype: i32, shape: [8, P, 1], x-range: [0, 24]}
  - {name: dy, dtype: bf16, shape: [8, P, D]}
nodes:
  - {name: rows, op: gather, args: [x, ids], dim: 1}
  - {name: dx, op: grad, args: [rows, x, dy]}
outputs: [dx]
