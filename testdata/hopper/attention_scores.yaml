name: attention_scores
doc: Changed scores with all their gradients. One attention has ALiBi, a soft cap and sinks, and the other a table by distance and a window.
dims: {S: 200, D: 64}
inputs:
  - {name: q,      dtype: bf16, shape: [1, 2, S, D]}
  - {name: k,      dtype: bf16, shape: [1, 1, S, D]}
  - {name: v,      dtype: bf16, shape: [1, 1, S, D]}
  - {name: dy,     dtype: bf16, shape: [1, 2, S, D]}
  - {name: slopes, dtype: f32,  shape: [2, 1, 1], x-range: [0.05, 0.5]}
  - {name: sinks,  dtype: bf16, shape: [2]}
  - {name: table,  dtype: f32,  shape: [8, 2]}
nodes:
  - {name: i,        op: iota, shape: [S, 1], dim: 0}
  - {name: j,        op: iota, shape: [S], dim: 0}
  - {name: ahead,    op: sub, args: [j, i]}
  - {name: distance, op: cast, args: [ahead], dtype: f32}
  - {name: alibi,    op: mul, args: [slopes, distance]}
  - {name: y,        op: attention, args: [q, k, v, alibi, sinks], causal: true, softcap: 2}
  - {name: dq,       op: grad, args: [y, q, dy]}
  - {name: dk,       op: grad, args: [y, k, dy]}
  - {name: dv,       op: grad, args: [y, v, dy]}
  - {name: dslopes,  op: grad, args: [y, slopes, dy]}
  - {name: dsinks,   op: grad, args: [y, sinks, dy]}
  - {name: apart,    op: abs, args: [ahead]}
  - {name: bucket,   op: div, args: [apart, 4]}
  - {name: rows,     op: take, args: [table, bucket]}
  - {name: learnt,   op: transpose, args: [rows], perm: [2, 0, 1]}
  - {name: near,     op: lt, args: [apart, 40]}
  - {name: hidden,   op: constant, dtype: f32, value: "-inf"}
  - {name: bias,     op: where, args: [near, learnt, hidden]}
  - {name: z,        op: attention, args: [q, k, v, bias]}
  - {name: dtable,   op: grad, args: [z, table, dy]}
outputs: [y, dq, dk, dv, dslopes, dsinks, z, dtable]
