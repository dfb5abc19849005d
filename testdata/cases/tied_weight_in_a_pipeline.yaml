doc: A weight that two stages read is updated in place on both, by work that runs on one.
mesh: [{name: pp, size: 3}, {name: d, size: 2}]
pipeline: {axis: pp, microbatches: 2}
inputs:
  - {name: x,      dtype: f32, shape: [8, 4], sharding: [d, null], microbatch_dim: 0}
  - {name: tied,   dtype: f32, shape: [4, 4], sharding: [d, null]}
  - {name: middle, dtype: f32, shape: [4, 4], sharding: [d, null]}
nodes:
  - {name: first,       op: linear, args: [x, tied]}
  - {name: second,      op: linear, args: [first, middle], stage: 1}
  - {name: third,       op: linear, args: [second, tied], stage: 2}
  - {name: wave,        op: sin, args: [third]}
  - {name: loss,        op: mean, args: [wave]}
  - {name: dtied,       op: grad, args: [loss, tied]}
  - {name: dmiddle,     op: grad, args: [loss, middle]}
  - {name: next_tied,   op: sub, args: [tied, dtied]}
  - {name: next_middle, op: sub, args: [middle, dmiddle]}
outputs:
  - loss
  - {name: next_tied, sharding: [d, null], alias: tied}
  - {name: next_middle, sharding: [d, null], alias: middle}
