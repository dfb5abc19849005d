#!/bin/bash
# Products that must have the same bits on both ranks of c. A ring over c would add their slots in two orders.
. scripts/testing.sh
mesh='mesh: [{name: a, size: 2}, {name: c, size: 2}]'
x='{name: x, dtype: bf16, shape: [96, 16], sharding: [null, c]}'

for columns in 48 50; do # w is moved by a permute, and then by an exchange
    ok "$TCC" check - --overlap ring --device host << GRAPH
$mesh
inputs: [$x, {name: w, dtype: bf16, shape: [16, $columns], sharding: [null, c]}]
nodes:
  - {name: v, op: neg, args: [w], sharding: [null, a]}
  - {name: y, op: matmul, args: [x, v], sharding: [null, a]}
outputs: [{name: y, sharding: [null, a]}]
GRAPH
done

# Each rank has its own and its neighbour's weights, and both get the same maximum.
ok "$TCC" check - --overlap ring --device host << GRAPH
mode: manual
$mesh
inputs: [$x, {name: w, dtype: bf16, shape: [16, 48], sharding: [null, c]}]
nodes:
  - {name: other, op: permute, args: [w], axes: [c], pairs: [[0, 1], [1, 0]]}
  - {name: v, op: maximum, args: [w, other]}
  - {name: whole, op: all_gather, args: [x], axes: [c], dim: 1}
  - {name: y, op: matmul, args: [whole, v]}
outputs: [y]
GRAPH
summary
