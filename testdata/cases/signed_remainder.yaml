doc: A remainder of zero has the sign of the dividend, as in PyTorch, which shows in what is divided by it.
inputs:
  - {name: a, dtype: f32, shape: [64], x-values: [-3, 3, 2]}
  - {name: b, dtype: f32, shape: [64], x-values: [-1.5, 1.5]}
nodes:
  - {name: rest, op: mod, args: [a, b]}
  - {name: y, op: div, args: [1, rest]}
outputs: [y]
