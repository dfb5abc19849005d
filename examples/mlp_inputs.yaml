doc: Inputs for llama_mlp at its small sizes, made from nothing by `tcc run`.
dims: {B: 2, S: 64, D: 128, F: 384}
nodes:
  - {name: position, op: iota, shape: [B, S, D], dim: 1, dtype: bf16}
  - {name: x,        op: cos, args: [position]}
  - {name: norm,     op: constant, value: 1, dtype: bf16, shape: [D]}
  - {name: w_gate,   op: constant, value: 0.0078125, dtype: bf16, shape: [F, D]}
  - {name: w_down,   op: transpose, args: [w_gate]}
outputs: [x, norm, w_gate, {name: w_up, value: w_gate}, w_down]
