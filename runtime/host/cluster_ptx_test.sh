#!/bin/sh
# The GPU's side of clusters and dependent launch builds without sm_90a, and gives the instructions that the twin models.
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
#include <tcc_hopper_ptx.cuh>
__global__ void exchange(float *x) {
    tcc_await_predecessor();
    tcc_release_successor();
#if __CUDA_ARCH__ >= 900
    const uint32_t at = tcc_shared_address(tcc_shared());
    const int other = tcc_cluster_rank() ^ 1;
    tcc_meet_cluster();
    tcc_store_shared_of(other, at, tcc_load<4>(x));
    tcc_barrier_arrive_of(other, at + 16);
    tcc_fence_cluster();
    tcc_sync_cluster();
    tcc_store(x, tcc_load_shared_of<1, float>(other, at));
#endif
}
END
for arch in 80 90; do
    "$nvcc" -arch="sm_$arch" -cubin -keep -keep-dir "$work" -Werror all-warnings -Iruntime/include "$work/all.cu" \
        -o "$work/all.cubin"
done
for instruction in griddepcontrol.wait griddepcontrol.launch_dependents barrier.cluster.arrive.relaxed \
    st.shared::cluster.v4 ld.shared::cluster mbarrier.arrive.release.cluster fence.acq_rel.cluster; do
    grep -qF "$instruction" "$work/all.ptx" || { echo "no $instruction" && exit 1; }
done
echo "1 passed, 0 failed"
