doc: Sums of rows whose indices repeat or lie outside, and updates of one layer of a stack.
dims: {V: 50, D: 264, P: 70}
mesh: [{name: t, size: 2}]
inputs:
  - {name: table, dtype: bf16, shape: [V, D], sharding: [t, null]}
  - {name: ids, dtype: i64, shape: [2, P/2], x-range: [-2, 53]}
  - {name: dy, dtype: bf16, shape: [2, P/2, D]}
  - {name: x, dtype: f16, shape: [2, 12, 3, 17], sharding: [t, null, null, null]}
  - {name: rows, dtype: i32, shape: [2, 40, 3, 1], x-range: [-1, 13]}
  - {name: each, dtype: i32, shape: [2, 12, 3, 9], x-range: [-1, 18]}
  - {name: d_rows, dtype: f16, shape: [2, 40, 3, 17]}
  - {name: d_each, dtype: f16, shape: [2, 12, 3, 9]}
  - {name: stack, dtype: f32, shape: [3, 2, 6, 8], sharding: [null, t, null, null]}
  - {name: layers, dtype: f32, shape: [3, 2, 6, 8]}
  - {name: new, dtype: f32, shape: [1, 2, 2, 8]}
  - {name: start, dtype: i32, shape: [], x-values: [5]}
  - {name: places, dtype: i32, shape: [1, 2, 2, 1], x-values: [-1, 2, 2, 6]}
nodes:
  - {name: taken, op: take, args: [table, ids]}
  - {name: d_table, op: grad, args: [taken, table, dy]}
  - {name: change, op: mul, args: [d_table, 0.1]}
  - {name: stepped, op: sub, args: [table, change]}
  - {name: by_rows, op: gather, args: [x, rows], dim: 1}
  - {name: from_rows, op: grad, args: [by_rows, x, d_rows]}
  - {name: one_by_one, op: gather, args: [x, each], dim: 3}
  - {name: from_each, op: grad, args: [one_by_one, x, d_each]}

  - {name: layer0, op: slice, args: [stack], dim: 0, stop: 1}
  - {name: new0, op: dynamic_update, args: [layer0, new, start], dim: 2}
  - {name: stack0, op: dynamic_update, args: [stack, new0, 0], dim: 0}
  - {name: total0, op: sum, args: [stack0], dims: [0, 2], keepdim: true}
  - {name: next, op: add, args: [new, total0]}
  - {name: layer2, op: slice, args: [stack], dim: 0, start: 2}
  - {name: new2, op: scatter, args: [layer2, places, next], dim: 2}
  - {name: stack2, op: dynamic_update, args: [stack0, new2, 2], dim: 0}

  - {name: kept, op: slice, args: [layers], dim: 0, stop: 1}
  - {name: middle, op: slice, args: [layers], dim: 0, start: 1, stop: 2}
  - {name: last, op: slice, args: [layers], dim: 0, start: 2}
  - {name: new_middle, op: scatter, args: [middle, places, new], dim: 2}
  - {name: new_last, op: dynamic_update, args: [last, new, start], dim: 2}
  - {name: joined, op: concat, args: [kept, new_middle, new_last], dim: 0}
outputs:
  - {name: stepped, alias: table}
  - from_rows
  - from_each
  - {name: stack2, alias: stack}
  - {name: joined, alias: layers}
  - new_middle
