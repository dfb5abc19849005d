name: attention_caches
doc: A paged cache of two sequences, under one new token, under three, and under a chunk of them. Some entries of the table name no page.
dims: {PAGES: 50, USED: 40, T: 16*USED}
inputs:
  - {name: one,    dtype: bf16, shape: [2, 4, 1, 128]}
  - {name: three,  dtype: bf16, shape: [2, 4, 3, 128]}
  - {name: chunk,  dtype: bf16, shape: [2, 1, 70, 128]}
  - {name: keys,   dtype: bf16, shape: [PAGES, 16, 1, 128]}
  - {name: values, dtype: bf16, shape: [PAGES, 16, 1, 128]}
  - {name: table,  dtype: i32,  shape: [2, USED], x-range: [-1, 50]}
  - {name: length, dtype: i32,  shape: [2, 1, 1, 1], x-range: [100, 640]}
nodes:
  - {name: k_pages, op: take, args: [keys, table]}
  - {name: k_rows,  op: reshape, args: [k_pages], shape: [2, T, 1, 128]}
  - {name: k,       op: transpose, args: [k_rows], perm: [0, 2, 1, 3]}
  - {name: v_pages, op: take, args: [values, table]}
  - {name: v_rows,  op: reshape, args: [v_pages], shape: [2, T, 1, 128]}
  - {name: v,       op: transpose, args: [v_rows], perm: [0, 2, 1, 3]}
  - {name: j,       op: iota, shape: [T], dim: 0}
  - {name: filled,  op: lt, args: [j, length]}
  - {name: y_one,   op: attention, args: [one, k, v, filled]}
  - {name: y_three, op: attention, args: [three, k, v], causal: true}
  - {name: y_chunk, op: attention, args: [chunk, k, v, filled]}
outputs: [y_one, y_three, y_chunk]
