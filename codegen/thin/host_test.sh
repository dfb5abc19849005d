#!/bin/bash
. scripts/testing.sh
. codegen/testing/hopper_host.sh
cat > "$work/step.yaml" << 'END'
inputs:
  - {name: x, dtype: bf16, shape: [3, 64]}
  - {name: up, dtype: bf16, shape: [2112, 64]}
  - {name: down, dtype: bf16, shape: [32, 2112]}
  - {name: head, dtype: bf16, shape: [16, 32]}
nodes:
  - {name: n, op: rms_norm, args: [x]}
  - {name: h, op: linear, args: [n, up]}
  - {name: o, op: linear, args: [h, down]}
  - {name: m, op: rms_norm, args: [o]}
  - {name: y, op: linear, args: [m, head]}
outputs: [y]
END
"$TCC" "$work/step.yaml" -o "$work/kernels.cu"
run_hopper_host codegen/thin/host.cu tcc_thin_matmul.cuh && said "3 passed"
summary
