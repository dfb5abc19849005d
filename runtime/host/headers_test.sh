#!/bin/sh
# Holds the twin's headers against the vendors'. One program repeats each of the twin's prototypes, and prints each of
# its constants and the layout of each of its structs. It must compile against both sets, and print the same.
set -eu
cuda=${CUDA_HOME:-/usr/local/cuda}
if [ ! -f "$cuda/include/nccl.h" ] && [ ! -f /usr/include/nccl.h ] || [ ! -f "$cuda/include/cublasLt.h" ]; then
    echo "skipped: no CUDA toolkit with NCCL"
    [ -z "${CI:-}" ]
    exit
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
twin=runtime/host/include
cat "$twin/cuda_runtime_api.h" "$twin/nccl.h" "$twin/cublasLt.h" >"$work/all"

fields() {
    type=$1
    shift
    for field; do echo "SHOW(offsetof($type, $field)); SHOW(sizeof(($type *)0)->$field);"; done
}

{
    printf '#include <%s>\n' stdio.h stddef.h cuda_runtime_api.h nccl.h cublasLt.h
    printf '%s\n' '#define SHOW(x) printf("%s %lld\n", #x, (long long)(x))'
    awk '/^(const char|size_t|cudaError_t|ncclResult_t|cublasStatus_t) .*\(/ { open = 1 } open { print } /;$/ { open = 0 }' "$work/all"
    echo 'int main(void) {'
    grep -oE '\b(cuda|nccl|CU)[A-Za-z0-9_]+ = ' "$work/all" | sed 's/\(.*\) = /SHOW(\1);/'
    sed -nE 's/^#define ((cuda|NCCL_)[A-Za-z_]+) [-(0-9].*/SHOW(\1);/p' "$work/all"
    fields cudaLaunchConfig_t gridDim.z blockDim.x dynamicSmemBytes stream attrs numAttrs
    fields 'struct cudaFuncAttributes' maxThreadsPerBlock ptxVersion binaryVersion maxDynamicSharedSizeBytes
    fields cudaLaunchAttribute id val val.cooperative val.clusterDim.z val.programmaticStreamSerializationAllowed
    fields cublasLtMatmulHeuristicResult_t algo workspaceSize state wavesCount reserved
    fields ncclConfig_t size magic version blocking maxCTAs
    fields ncclUniqueId internal
    fields cudaIpcMemHandle_t reserved
    echo '}'
} >"$work/show.c"

${CC:-cc} -Werror -I "$twin" "$work/show.c" -o "$work/twin"
${CC:-cc} -Werror -isystem "$cuda/include" "$work/show.c" -o "$work/real"
"$work/twin" >"$work/twin.txt"
"$work/real" | diff "$work/twin.txt" -
[ "$(wc -l <"$work/twin.txt")" -gt 100 ] && grep -q '^cublasStatus_t cublasLtMatmul(' "$work/show.c" || exit 1
echo "1 passed, 0 failed"
