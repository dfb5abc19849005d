name: attention_masks
doc: Hopper's attention after a survey, with packed documents, a window and queries that see nothing; with huge scores; and with wide heads.
dims: {S: 400}
inputs:
  - {name: q,        dtype: bf16, shape: [1, 2, S, 128]}
  - {name: k,        dtype: bf16, shape: [1, 1, S, 128]}
  - {name: v,        dtype: bf16, shape: [1, 1, S, 128]}
  - {name: dy,       dtype: bf16, shape: [1, 2, S, 128]}
  - {name: document, dtype: i32,  shape: [S], x-range: [0, 2], x-sorted: true}
  - {name: latent,   dtype: bf16, shape: [1, 1, 200, 192]}
  - {name: narrow,   dtype: bf16, shape: [1, 1, 200, 128]}
  - {name: wide,     dtype: f16,  shape: [1, 1, 150, 256], x-range: [-0.5, 0.5]}
  - {name: many,     dtype: bf16, shape: [1, 1, 200, 56]}
  - {name: few,      dtype: bf16, shape: [1, 1, 140, 56]}
nodes:
  - {name: of_query, op: reshape, args: [document], shape: [S, 1]}
  - {name: same,     op: eq, args: [of_query, document]}
  - {name: i,        op: iota, shape: [S, 1], dim: 0}
  - {name: j,        op: iota, shape: [S], dim: 0}
  - {name: back,     op: sub, args: [i, j]}
  - {name: near,     op: lt, args: [back, 260]}
  - {name: real,     op: lt, args: [i, 380]}
  - {name: window,   op: and, args: [near, real]}
  - {name: mask,     op: and, args: [same, window]}
  - {name: y,        op: attention, args: [q, k, v, mask], causal: true}
  - {name: dq,       op: grad, args: [y, q, dy]}
  - {name: dk,       op: grad, args: [y, k, dy]}
  - {name: dv,       op: grad, args: [y, v, dy]}
  - {name: y_latent, op: attention, args: [latent, latent, narrow], causal: true, scale: 0.01}
  - {name: y_wide,   op: attention, args: [wide, wide, wide], causal: true}
  - {name: q_huge,   op: pad, args: [many], dim: 3, after: 8, value: 28}
  - {name: k_huge,   op: pad, args: [few], dim: 3, after: 8, value: 28}
  - {name: y_huge,   op: attention, args: [q_huge, k_huge, few], causal: true}
  - {name: d_few,    op: grad, args: [y_huge, few, many]}
  - {name: d_many,   op: grad, args: [y_huge, many, many]}
outputs: [y, dq, dk, dv, y_latent, y_wide, y_huge, d_few, d_many]
