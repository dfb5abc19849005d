#!/bin/bash
# A sum that spans ranks gives the bits that one rank gives, at infinities and zeros too.
. scripts/testing.sh
cd "$work" || exit 1

cat > values.yaml << 'GRAPH'
nodes:
  - {name: a, op: constant, dtype: f32, value: [[3, -1], [3, -3], [2e38, -2e38], [1, 1]]}
  - {name: b, op: constant, dtype: f32, value: [[1, 1], [0, 0], [0, 0], [1, 1]]}
  - {name: zero, op: constant, dtype: f32, value: 0}
  - {name: huge, op: constant, dtype: f32, value: [[inf]]}
  - {name: table, op: constant, dtype: bf16, value: [[-0.0, 1], [0, -0.0], [-0.0, 0], [2, -0.0]]}
  - {name: at, op: constant, dtype: i32, value: [[0, 3], [2, 1], [-1, 4]]}
  - {name: start, op: constant, dtype: i32, value: 1}
  - {name: parts, op: constant, dtype: f32, value: [-0.0, 0]}
outputs: [a, b, zero, huge, table, at, start, parts]
GRAPH
cat > sums.yaml << 'GRAPH'
mesh: [{name: d, size: 2}, {name: e, size: 2}] # y is added up on the host either way, which makes its NaNs alike
inputs:
  - {name: a, dtype: f32, shape: [4, 2], sharding: [null, d]}
  - {name: b, dtype: f32, shape: [4, 2], sharding: [null, d]}
  - {name: zero, dtype: f32, shape: []}
  - {name: huge, dtype: f32, shape: [1, 1]}
  - {name: table, dtype: bf16, shape: [4, 2], sharding: [d, null]}
  - {name: at, dtype: i32, shape: [3, 2]}
  - {name: start, dtype: i32, shape: []}
  - {name: parts, dtype: f32, shape: [2], partial: [d]}
nodes:
  - {name: p, op: sum, args: [a], dims: [1], keepdim: true}
  - {name: q, op: sum, args: [b], dims: [1], keepdim: true}
  - {name: y, op: OP}
  - {name: z, op: add, args: [y, q]}
  - {name: taken, op: take, args: [table, at]}
  - {name: gathered, op: gather, args: [table, at], dim: 0}
  - {name: window, op: dynamic_slice, args: [table, start], dim: 0, size: 2}
  - {name: strided, op: slice, args: [table], dim: 0, step: 2}
outputs: [{name: y, partial: [d, e]}, z, taken, {name: gathered, partial: [d]}, window, strided, parts]
GRAPH
ok "$TCC" run values.yaml -o in --device host
ops=('div, args: [p, 0]' 'div, args: [p, zero]' 'mul, args: [p, 3]' 'neg, args: [p]' 'matmul, args: [p, huge]')
[ -z "${TCC_SOAK:-}" ] || ops+=('mul, args: [huge, p]' 'mul, args: [p, 0]' 'mul, args: [p, -0.5]' 'div, args: [p, 1e-30]')
for op in "${ops[@]}"; do
    sed "s/OP/$op/" sums.yaml > graph.yaml
    ok "$TCC" run graph.yaml -i in -o two --device host
    ok "$TCC" run graph.yaml -i in -o one --device host --mesh d=1
    ok cmp one two || echo "  with $op"
    sed -i '/name: \(taken\|gathered\|window\|strided\), op/d; s/, z, .*/, z]/' sums.yaml # once is enough
done
summary
