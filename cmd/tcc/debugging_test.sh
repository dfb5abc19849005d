#!/bin/bash
# tcc run --dump and --find-nan.
. scripts/testing.sh
cd "$work" || exit 1
cat > in.yaml << 'END'
floats: {first: 1}
nodes:
  - {name: x, expr: "iota(shape=[5, 4], dim=0, dtype=f32) + first"}
  - {name: w, op: constant, dtype: f32, shape: [4, 4], value: 1}
outputs: [x, w]
END
cat > g.yaml << 'END'
floats: {top: 100}
mesh: [{name: tp, size: 2}]
inputs: [{name: x, dtype: f32, shape: [5, 4], sharding: [tp, null]}, {name: w, dtype: f32, shape: [4, 4]}]
nodes:
  - {name: layer.h, op: matmul, args: [x, w]}
  - {name: layer.gap, expr: top - layer.h}
  - {name: layer.same, expr: layer.gap}
  - {name: logs, op: log, args: [layer.gap]}
  - {name: y, op: matmul, args: [logs, w]}
outputs: [{name: y, sharding: [tp, null]}]
END
run() { "$TCC" run g.yaml --device host -i in.st "$@"; }
ok "$TCC" run in.yaml -o in.st --device host
ok run -o plain.st --report plain.json
ok run -o dumped.st --report dumped.json --dump 'layer.*' --dump y
ok cmp plain.json dumped.json
ok "$TCC" inspect dumped.st --stats '*' && said "layer.h: min 4, max 20, mean 12" && said "layer.gap: min 80, max 96"
said "layer.same: min 80, max 96"
ok cmp <("$TCC" inspect plain.st --stats y) <("$TCC" inspect dumped.st --stats y)
exits 1 run -o none.st --dump log && said "no value is called 'log'" && said "'logs'"

ok run -o found.st --find-nan && said "no NaN is stored" && said "no infinity is stored"
ok cmp plain.st found.st
ok run -o found.st --find-nan -D top=16 && said "the first NaN is on rank 1, in 'logs'" && said "the first infinity is on rank 1, in 'logs'"
ok "$TCC" run in.yaml -o in.st --device host -D first=1e39
ok run -o found.st --find-nan && said "the first infinity is on rank 0, in the input 'x'"

cat > manual.yaml << 'END'
mode: manual
mesh: [{name: tp, size: 3}]
nodes: [{name: mine, op: axis_index, axes: [tp]}, {name: all, op: all_reduce, args: [mine], axes: [tp]}]
outputs: [all]
END
ok "$TCC" run manual.yaml --device host -o manual.st --dump mine
ok "$TCC" inspect manual.st --stats mine && said "min 0, max 2" && said "of 3"
summary
