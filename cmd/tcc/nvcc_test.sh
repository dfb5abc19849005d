#!/bin/bash
# Every workload builds with nvcc, with no warning, spill or local memory, and all link into the documented program.
# One architecture here; all three with TCC_SOAK or TCC_EVERY_ARCH.
. scripts/testing.sh

[ -n "${TCC_NVCC:-}" ] || { echo "skipped: this build has no nvcc" && exit 0; }
targets=(h100:90)
[ -z "${TCC_SOAK:-}${TCC_EVERY_ARCH:-}" ] || targets+=(a100:80 b200:100)
read -r -a cflags < <("$TCC" --cflags)
read -r -a libs < <("$TCC" --libs)

for target in "${targets[@]}"; do
    for graph in testdata/workloads/*.yaml; do
        source=$work/$(basename "$graph" .yaml)
        ok "$TCC" "$graph" --target "${target%:*}" -o "$source.cu"
        ok "$TCC_NVCC" -arch="sm_${target#*:}" -Werror all-warnings -Xcompiler -Wall,-Werror,-Wno-unknown-pragmas \
            -Xptxas -warn-spills,-warn-lmem-usage "${cflags[@]}" -c "$source.cu" -o "$source.o"
    done
    ok cc -std=c11 -Wall -Wextra -Werror "${cflags[@]}" -I"$work" examples/host.c "$work"/*.o "${libs[@]}" -o "$work/host"
done
summary
