#!/bin/bash
# Every workload builds with nvcc, with no warning, note, spill or local memory, and all link into the documented program.
# The golden files' code is built for sm_90a, or with TCC_OTHER_ARCHS for sm_80 and sm_100. TCC_SOAK adds other targets'.
. scripts/testing.sh

[ -n "${TCC_NVCC:-}" ] || { echo "skipped: this build has no nvcc" && exit 0; }
targets=(h100:90a)
[ -z "${TCC_OTHER_ARCHS:-}" ] || targets=(h100:80 h100:100)
[ -z "${TCC_SOAK:-}" ] || targets=(h100:80 h100:90 h100:90a h100:100 a100:80 l40s:89 b200:100)
read -r -a cflags < <("$TCC" --cflags)
read -r -a libs < <("$TCC" --libs)

for target in "${targets[@]}"; do
    for graph in testdata/workloads/*.yaml; do
        source=$work/$(basename "$graph" .yaml)
        ok "$TCC" "$graph" --target "${target%:*}" -o "$source.cu"
        # For sm_89 ptxas chooses to spill two words of a norm so that one more block fits, unless told that one will do.
        [ "${target#*:}" != 89 ] || sed -i -E 's/(__launch_bounds__\([0-9]+)\)/\1, 1)/' "$source.cu"
        ok "$TCC_NVCC" -gencode="arch=compute_${target#*:},code=sm_${target#*:}" -Werror all-warnings \
            -Xcompiler -Wall,-Werror,-Wno-unknown-pragmas \
            -Xptxas -warn-spills,-warn-lmem-usage "${cflags[@]}" -c "$source.cu" -o "$source.o"
        [ ! -s "$work/said" ] || said "nothing" # ptxas only notes that it has serialised wgmma
    done
    ok cc -std=c11 -Wall -Wextra -Werror "${cflags[@]}" -I"$work" examples/host.c "$work"/*.o "${libs[@]}" -o "$work/host"
done
# The driver for GPUs loads a graph as `tcc run` builds it, and gets as far as asking for its inputs.
ok "$TCC" testdata/workloads/decode_mlp.yaml -o "$work/loaded.cu"
sed -i 's/__attribute__((visibility("hidden")))//' "$work/loaded.cu"
ok "$TCC_NVCC" -arch=sm_90 -cudart shared -Xcompiler -fPIC -shared "${cflags[@]}" "$work/loaded.cu" -o "$work/loaded.so"
exits 1 "$TCC_BUILD/libexec/tcc/run-cuda" "$work/loaded.so" decode_mlp -o "$work/out" && said "no file holds the input"
summary
