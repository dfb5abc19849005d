doc: >-
  Experts with a packed gate and up, a bias, and all gradients. LOW and HIGH bound the groups, so they can be one, or out of
  range.
dims: {T: 40, K: 2, E: 4, D: 64, F: 64, LOW: -1, HIGH: E + 1}
mesh: [{name: ep, size: 2}, {name: tp, size: 1}]
inputs:
  - {name: x, dtype: bf16, shape: [T, 1, D], sharding: [ep, null, null]}
  - {name: drawn, dtype: i64, shape: [T, K], sharding: [ep, null], x-range: [0, 1000]}
  - {name: shares, dtype: bf16, shape: [T, K, 1], sharding: [ep, null, null]}
  - {name: packed, dtype: bf16, shape: [E, 2 * F, D], sharding: [ep, null, null], x-range: [-0.2, 0.2]}
  - {name: down, dtype: bf16, shape: [E, F, D], sharding: [ep, tp, null], x-range: [-0.2, 0.2]}
  - {name: bias, dtype: bf16, shape: [E, 1, D], sharding: [ep, null, null]}
  - {name: dy, dtype: bf16, shape: [T, D], sharding: [ep, null]}
nodes:
  - {name: chosen, expr: drawn % (HIGH - LOW) + LOW}
  - {name: both, expr: "grouped_matmul(x, transpose(packed), chosen)"}
  - {name: gated, expr: "silu(slice(both, dim=2, stop=F)) * slice(both, dim=2, start=F)"}
  - {name: one, op: constant, dtype: bf16, shape: [1], value: 1}
  - {name: results, expr: "grouped_matmul(gated, down, chosen) + grouped_matmul(one, bias, chosen)"}
  - {name: y, expr: "sum(results * shares, dims=[1])"}
  - {name: dx, op: grad, args: [y, x, dy]}
  - {name: dshares, op: grad, args: [y, shares, dy]}
  - {name: dpacked, op: grad, args: [y, packed, dy]}
  - {name: ddown, op: grad, args: [y, down, dy]}
  - {name: dbias, op: grad, args: [y, bias, dy]}
outputs:
  - {name: y, sharding: [ep, null]}
  - {name: dx, sharding: [ep, null, null]}
  - {name: dshares, sharding: [ep, null, null]}
  - {name: dpacked, sharding: [ep, null, null]}
  - {name: ddown, sharding: [ep, tp, null]}
  - {name: dbias, sharding: [ep, null, null]}
