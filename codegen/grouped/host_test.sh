#!/bin/bash
. scripts/testing.sh
. codegen/testing/hopper_host.sh
cat > "$work/step.yaml" << 'END'
mesh: [{name: ep, size: 2}]
inputs:
  - {name: x, dtype: bf16, shape: [24, 1, 64], sharding: [ep, null, null]}
  - {name: up, dtype: bf16, shape: [4, 64, 64], sharding: [ep, null, null]}
  - {name: down, dtype: bf16, shape: [4, 64, 64], sharding: [ep, null, null]}
nodes:
  - {name: chosen, expr: "(iota(shape=[24, 2], dim=0) + iota(shape=[24, 2], dim=1)) % 4"}
  - {name: y, expr: "grouped_matmul(sign(grouped_matmul(x, up, chosen)), down, chosen)"}
outputs: [{name: y, sharding: [ep, null, null]}]
END
"$TCC" "$work/step.yaml" --target testdata/hopper/target.yaml --overlap kernel -o "$work/kernels.cu"
run_hopper_host codegen/grouped/host.cu tcc_hopper_grouped.cuh && said "2 passed"
summary
