name: attention
doc: Hopper's attention without a mask, forward and backward. Lengths are ragged, and q, k and v lie as a projection leaves them.
inputs:
  - {name: qkv, dtype: bf16, shape: [1, 333, 4, 128]}
  - {name: dy,  dtype: bf16, shape: [1, 2, 333, 128]}
  - {name: hq,  dtype: f16,  shape: [2, 1, 130, 64]}
  - {name: hk,  dtype: f16,  shape: [2, 1, 650, 64]}
  - {name: hv,  dtype: f16,  shape: [2, 1, 650, 64]}
  - {name: hdy, dtype: f16,  shape: [2, 1, 130, 64]}
nodes:
  - {name: heads, op: transpose, args: [qkv], perm: [0, 2, 1, 3]}
  - {name: q,     op: slice, args: [heads], dim: 1, stop: 2}
  - {name: k,     op: slice, args: [heads], dim: 1, start: 2, stop: 3}
  - {name: v,     op: slice, args: [heads], dim: 1, start: 3}
  - {name: y,     op: attention, args: [q, k, v], causal: true}
  - {name: dq,    op: grad, args: [y, q, dy]}
  - {name: dk,    op: grad, args: [y, k, dy]}
  - {name: dv,    op: grad, args: [y, v, dy]}
  - {name: hy,    op: attention, args: [hq, hk, hv]}
  - {name: hdq,   op: grad, args: [hy, hq, hdy]}
  - {name: hdk,   op: grad, args: [hy, hk, hdy]}
  - {name: hdv,   op: grad, args: [hy, hv, hdy]}
outputs: [y, dq, dk, dv, hy, hdq, hdk, hdv]
