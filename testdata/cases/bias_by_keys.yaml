name: bias_by_keys
doc: The gradients of a bias for each head and key, and of a table too large for each thread to have bins of its own. Heads and queries are cut unevenly.
dims: {S: 37, G: 2, W: 6}
mesh: [{name: tp, size: 3}, {name: cp, size: 2}]
inputs:
  - {name: q,     dtype: bf16, shape: [1, 4, S, 16], sharding: [null, tp, cp, null]}
  - {name: k,     dtype: bf16, shape: [1, G, S, 16], sharding: [null, null, cp, null]}
  - {name: gates, dtype: f32,  shape: [4, 1, S]}
  - {name: table, dtype: f32,  shape: [4, 70]}
nodes:
  - {name: i,      op: iota, shape: [S, 1], dim: 0}
  - {name: j,      op: iota, shape: [S], dim: 0}
  - {name: behind, op: sub, args: [i, j]}
  - {name: learnt, op: take, args: [table, behind], dim: 1}
  - {name: gated,  op: mul, args: [learnt, gates]}
  - {name: hidden, op: constant, dtype: f32, value: "-inf"}
  - {name: near,   op: lt, args: [behind, W]}
  - {name: bias,   op: where, args: [near, gated, hidden]}
  - {name: y,      op: attention, args: [q, k, k, bias], causal: true}
  - {name: dgates, op: grad, args: [y, gates, q]}
  - {name: dtable, op: grad, args: [y, table, q]}
outputs: [dgates, dtable]
