doc: A decode step on a cache that is sharded by position. The last ranks see no key, and must not spoil the others' results.
dims: {B: 2, H: 4, T: 256, E: 16}
mesh: [{name: cp, size: 4}]
inputs:
  - {name: q,       dtype: bf16, shape: [B, H, 1, E]}
  - {name: k,       dtype: bf16, shape: [B, 2, 1, E]}
  - {name: v,       dtype: bf16, shape: [B, 2, 1, E]}
  - {name: k_cache, dtype: bf16, shape: [B, 2, T, E], sharding: &by_position [null, null, cp, null]}
  - {name: v_cache, dtype: bf16, shape: [B, 2, T, E], sharding: *by_position}
  - {name: at,      dtype: i32,  shape: [], x-range: [70, 120]}
nodes:
  - {name: keys,      op: dynamic_update, args: [k_cache, k, at], dim: 2}
  - {name: values,    op: dynamic_update, args: [v_cache, v, at], dim: 2}
  - {name: positions, op: iota, shape: [T], dim: 0}
  - {name: filled,    op: le, args: [positions, at]}
  - {name: y,         op: attention, args: [q, keys, values, filled]}
outputs:
  - y
  - {name: keys,   sharding: *by_position, alias: k_cache}
  - {name: values, sharding: *by_position, alias: v_cache}
