#!/bin/sh
# The runtime's kernels build for GPUs without a warning, a spill or local memory, and use the instructions meant.
set -eu
nvcc=${NVCC:-${CUDA_HOME:-/usr/local/cuda}/bin/nvcc}
if [ ! -x "$nvcc" ]; then
    echo "skipped: no nvcc"
    [ -z "${CI:-}" ]
    exit
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cat >"$work/all.cu" <<'END'
#include "runtime/kernels.cu"
#include <tcc_matmul.cuh>
extern const tcc_matmul_kernel kernels[];
const tcc_matmul_kernel kernels[] = {TCC_MATMUL_KERNEL(tcc_bf16, 1, 0, 128), TCC_MATMUL_KERNEL(tcc_bf16, 1, 1, 128),
                                     TCC_MATMUL_KERNEL(tcc_f16, 0, 0, 128), TCC_MATMUL_KERNEL(tcc_f16, 0, 1, 128),
                                     TCC_MATMUL_KERNEL(tcc_bf16, 1, 1, 64), TCC_MATMUL_KERNEL(tcc_f16, 1, 0, 32)};
END
passed=0
archs=90
[ -z "${TCC_SOAK:-}" ] || archs="80 89 90 100"
for arch in $archs; do
    "$nvcc" -arch="sm_$arch" -cubin -keep -keep-dir "$work" -Werror all-warnings \
        -Xptxas -warn-spills,-warn-lmem-usage -I. -Iruntime/include "$work/all.cu" -o "$work/all.cubin"
    for instruction in mma.sync.aligned.m16n8k16 cp.async.cg ldmatrix ld.global.cg.v4 st.global.v4 ld.acquire.sys; do
        grep -qF "$instruction" "$work/all.ptx" || { echo "no $instruction for sm_$arch" && exit 1; }
    done
    [ "$arch" -lt 90 ] || grep -qF multimem.ld_reduce "$work/all.ptx" || { echo "no multimem for sm_$arch" && exit 1; }
    passed=$((passed + 1))
done

# PyTorch may have loaded an older NCCL, in which a program must find every symbol that it needs.
[ -n "${TCC_NVCC:-}" ] || { echo "$passed passed, 0 failed" && exit; } # this build has no runtime for GPUs
needed=$(nm -u "$TCC_BUILD/lib/libtccrt.a" | grep ' U nccl')
! echo "$needed" | grep -E 'Window|DevComm' || exit 1
echo "$passed passed, 0 failed"
