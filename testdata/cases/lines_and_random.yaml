doc: Scans and sorts of lines that take a warp, a block and several launches, and random numbers, on uneven shards.
mesh: [{name: t, size: 2}]
inputs:
  - {name: logits, dtype: bf16, shape: [2, 4501], sharding: [null, t]}
  - {name: ids, dtype: i64, shape: [3, 1300], sharding: [t, null], x-range: [-9, 9]}
  - {name: x, dtype: f32, shape: [5, 21, 3], sharding: [t, null, null]}
  - {name: seed, dtype: i64, shape: []}
nodes:
  - {name: best, expr: "argsort(logits, descending=true, size=40)"}
  - {name: order, expr: "argsort(ids)"}
  - {name: offsets, expr: "cumsum(ids, dim=1)"}
  - {name: y, expr: "cummax(x, dim=1) + sort(x, dim=1) * prod(x, dims=[2], keepdim=true)"}
  - {name: dx, op: grad, args: [y, x]}
  - {name: noise, expr: "random(seed, 0, shape=[5, 64], distribution=normal)"}
  - {name: bits, expr: "random(seed, 1, shape=[5, 64], distribution=bits)"}
outputs: [best, order, offsets, y, dx, {name: noise, sharding: [t, null]}, {name: bits, sharding: [null, t]}]
