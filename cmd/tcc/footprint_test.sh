#!/bin/bash
# What a compiled graph asks of the program around it: device memory, warnings and symbols.
. scripts/testing.sh
read -r -a cflags < <("$TCC" --cflags --device host)
read -r -a libs < <(echo "$("$TCC" --libs --device host) ${TCC_SANITIZE:-}")
root=$PWD
cd "$work" || exit 1

# Each device has argv[1] percent of the signature's bytes. With argv[2] the caller supplies all that it may.
cat > fits.c << 'END'
#include "g.h"
#include <stdio.h>
#include <stdlib.h>
#include <tcc_twin.h>

static ncclComm_t worlds[64];

static void create(int rank, void *supplies) {
    tcc_options options = {.size = sizeof options};
    g_plan *plan;
    cudaSetDevice(rank);
    if (supplies) {
        cudaMalloc(&options.workspace, options.workspace_bytes = (size_t)g_signature.workspace_bytes);
        cudaMalloc(&options.state, options.state_bytes = (size_t)g_signature.state_bytes);
    }
    if (g_create(&plan, worlds[rank], &options)) puts(tcc_last_error()), fflush(stdout), _Exit(1);
    g_destroy(plan);
}

int main(int argc, char **argv) {
    int64_t bytes = g_signature.workspace_bytes + g_signature.state_bytes + g_signature.mapped_bytes + g_signature.warm_up_bytes;
    tcc_twin_configure(&(tcc_twin_config){.mode = TCC_TWIN_DRY, .devices = g_signature.ranks, .memory_bytes = bytes * atoll(argv[1]) / 100});
    ncclCommInitAll(worlds, g_signature.ranks, NULL);
    tcc_twin_run_ranks(g_signature.ranks, create, argc > 2 ? argv : NULL);
    _Exit(0);
}
END
for graph in llama_mlp decode_mlp pipeline_train; do
    ok "$TCC" "$root/testdata/workloads/$graph.yaml" --name g -o g.cu
    ok c++ "${cflags[@]}" -Wall -Wextra -Werror -fPIC -x c++ -c g.cu
    ok cc "${cflags[@]}" fits.c g.o "${libs[@]}" -o fits
    ok ./fits 100 && ok ./fits 100 supplied
    [ $graph != llama_mlp ] || { exits 1 ./fits 50 && said cudaMalloc; }
done
for source in "$root"/testdata/golden/*.cu; do ok c++ "${cflags[@]}" -Wall -Wextra -Werror -fsyntax-only -x c++ "$source"; done

if [ -n "${TCC_NVCC:-}" ]; then
    read -r -a cflags < <("$TCC" --cflags)
    read -r -a libs < <("$TCC" --libs)
    ok "$TCC" "$root/examples/fp8_linear.yaml" --name g --no-hopper -o g.cu
    ok "$TCC_NVCC" -arch=sm_90 -cudart shared -Xcompiler -fPIC -shared "${cflags[@]}" g.cu "${libs[@]}" -o g.so
    nm -D --defined-only g.so | awk '$2 ~ /[A-Z]/ {sub(/_of_header.*/, "", $3); sub(/^g_/, "NAME_", $3); print $3}' > exported
    ok grep -q NAME_run exported
    while read -r symbol; do ok grep -rqw "$symbol" "$root/docs" || echo "$symbol is not documented"; done < exported
fi
summary
