doc: >-
  The experts of a Mixtral 8x7B layer, with their norm, router and residual, and one expert on each of eight GPUs. A token goes
  to two of them.
name: mixtral_layer
x-small: {T: 48, D: 64, F: 128}
dims: {T: 65536, D: 4096, F: 14336, E: 8, K: 2}
mesh: [{name: ep, size: 8}]
inputs:
  - {name: x, dtype: bf16, shape: [T, D], sharding: [ep, null]}
  - {name: norm, dtype: bf16, shape: [D]}
  - {name: router, dtype: f32, shape: [E, D]}
  - {name: gate, dtype: bf16, shape: [E, F, D], sharding: [ep, null, null]}
  - {name: up, dtype: bf16, shape: [E, F, D], sharding: [ep, null, null]}
  - {name: down, dtype: bf16, shape: [E, D, F], sharding: [ep, null, null]}
nodes:
  - {name: normed, op: rms_norm, args: [x, norm], eps: 1e-5}
  - {name: scores, expr: "linear(cast(normed, dtype=f32), router)"}
  - {name: chosen, op: argsort, args: [scores], descending: true, size: K}
  - {name: shares, expr: "reshape(softmax(gather(scores, chosen, dim=1)), shape=[T, K, 1])"}
  - {name: rows, op: reshape, args: [normed], shape: [T, 1, D]}
  - {name: gated, expr: "silu(grouped_matmul(rows, transpose(gate), chosen)) * grouped_matmul(rows, transpose(up), chosen)"}
  - {name: results, expr: "grouped_matmul(gated, transpose(down), chosen)"}
  - {name: y, expr: "x + cast(sum(cast(results, dtype=f32) * shares, dims=[1]), dtype=bf16)"}
outputs:
  - {name: y, sharding: [ep, null]}
