#!/bin/bash
. scripts/testing.sh
. codegen/testing/hopper_host.sh
"$TCC" testdata/hopper/collectives.yaml --target testdata/hopper/target.yaml --overlap kernel -o "$work/kernels.cu"
run_hopper_host codegen/matmul/hopper_host.cu tcc_hopper_matmul.cuh && said "3 passed"
said "runs without its Hopper kernels: the file was not built for sm_90a"
summary
