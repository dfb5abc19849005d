doc: A step of gradient descent on an embedding touches only the rows that were looked up, which are about 0.1 GB.
x-at-most: {moved: 300000000}
x-small: {V: 100, D: 16, P: 64}
dims: {V: 40000000, D: 128, P: 65536}
mesh: [{name: t, size: 8}]
inputs:
  - {name: w, dtype: f32, shape: [V, D], sharding: [t, null]}
  - {name: ids, dtype: i32, shape: [P], sharding: [t], x-range: [0, 100]}
  - {name: dy, dtype: f32, shape: [P, D], sharding: [t, null]}
nodes:
  - {name: rows, op: take, args: [w, ids]}
  - {name: dw, op: grad, args: [rows, w, dy]}
  - {name: change, op: mul, args: [dw, 0.1]}
  - {name: next, op: sub, args: [w, change]}
outputs:
  - {name: next, alias: w}
