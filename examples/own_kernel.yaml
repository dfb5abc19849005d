# A tensor-parallel feed-forward block whose gate is a kernel of the user's: own_kernel.cu.
name: block
dims: {T: 64, D: 64, F: 256}
mesh: [{name: tp, size: 4}]
inputs:
  - {name: x, dtype: bf16, shape: [T, D], sharding: [tp, null]}
  - {name: w_gate, dtype: bf16, shape: [F, D], sharding: [tp, null]}
  - {name: w_up, dtype: bf16, shape: [F, D], sharding: [tp, null]}
  - {name: w_down, dtype: bf16, shape: [D, F], sharding: [null, tp]}
nodes:
  - {name: gate, op: linear, args: [x, w_gate]}
  - {name: up, op: linear, args: [x, w_up]}
  - name: own
    op: call
    args: [gate, up]
    kernel:
      symbol: squared_gate
      factors: [rows, columns]
      sharded: [rows, columns]
      operands: [{dtype: bf16, shape: [rows, columns]}, {dtype: bf16, shape: [rows, columns]}]
      results: [{dtype: bf16, shape: [rows, columns]}]
      numbers: [0.5]
  - {name: gated, expr: "equivalent(own, 0.5 * relu(gate) ** 2 * up)"}
  - {name: y, op: linear, args: [gated, w_down]}
outputs:
  - {name: y, sharding: [tp, null]}
