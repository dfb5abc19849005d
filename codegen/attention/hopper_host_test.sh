#!/bin/bash
. scripts/testing.sh
. codegen/testing/hopper_host.sh
cat > "$work/step.yaml" << 'END'
inputs:
  - {name: q, dtype: bf16, shape: [1, 2, 300, 64]}
  - {name: k, dtype: bf16, shape: [1, 1, 300, 64]}
nodes:
  - {name: y, op: attention, args: [q, k, k], causal: true}
  - {name: dk, op: grad, args: [y, k, q]}
outputs: [dk]
END
"$TCC" "$work/step.yaml" -o "$work/kernels.cu"
run_hopper_host codegen/attention/hopper_host.cu tcc_hopper_attention.cuh && said "2 passed"
summary
