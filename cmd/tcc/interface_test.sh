#!/bin/bash
# A compiled graph as its C caller meets it: checks, a stale header, and another graph's plan.
. scripts/testing.sh
read -r -a cflags < <("$TCC" --cflags --device host)
read -r -a libs < <(echo "$("$TCC" --libs --device host) ${TCC_SANITIZE:-}")
cd "$work" || exit 1
build() { ok "$TCC" "$1.yaml" --verify -o "$1.cu" "${@:2}" && ok c++ "${cflags[@]}" -fPIC -x c++ -c "$1.cu"; }

cat > checks.c << 'PROGRAM'
#include "g.h"
#include <assert.h>
#include <string.h>
#include <tcc_twin.h>

static ncclComm_t worlds[4];
static int *x[4], *y[4];

/* Ranks 0 and 1 always have good values. */
static void fill(int rank, int last, cudaStream_t stream) {
    int values[] = {1, 1, 1, rank < 2 ? 1 : last};
    assert(!cudaMemcpyAsync(x[rank], values, sizeof values, cudaMemcpyHostToDevice, stream));
}

static void expect(g_plan *plan, cudaStream_t stream, const char *message) {
    assert(g_wait(plan, stream, 0) == (message ? TCC_ERROR_CHECK : TCC_OK));
    assert(!message || !strcmp(tcc_last_error(), message));
}

static void live(int rank, void *options) {
    g_plan *plan;
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t captured;
    float times[100];
    assert(!cudaStreamCreate(&stream) && !cudaMalloc((void **)&x[rank], 16) && !cudaMalloc((void **)&y[rank], 16));
    assert(!g_create(&plan, worlds[rank], options));
    g_args args = {x[rank], y[rank]};
    expect(plan, stream, NULL);
    const int lasts[][3] = {{1, 1, 1}, {-1, 1, 1}, {1, 1, 1}, {1, 50, -1}};
    const char *const messages[] = {NULL, "negative: 100%s \"*/", NULL, "large"};
    for (int i = 0; i < 4; i++) {
        for (int run = 0; run < 3; run++) fill(rank, lasts[i][run], stream), assert(!g_run(plan, &args, stream));
        expect(plan, stream, messages[i]);
    }
    assert(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal) && !g_run(plan, &args, stream));
    assert(!cudaStreamEndCapture(stream, &graph) && !cudaGraphInstantiate(&captured, graph, 0));
    for (int i = 0; i < 4; i++) {
        for (int run = 0; run < 3; run++) fill(rank, lasts[i][run], stream), assert(!cudaGraphLaunch(captured, stream));
        expect(plan, stream, messages[i]);
    }
    assert(!tcc_plan_time_steps(plan, (const void *const *)&args, stream, times));
    expect(plan, stream, messages[1]);
    expect(plan, stream, NULL);
    cudaGraphExecDestroy(captured), cudaGraphDestroy(graph), g_destroy(plan);
    cudaFree(x[rank]), cudaFree(y[rank]), cudaStreamDestroy(stream);
}

int main(void) {
    assert(g_signature.input_count == 1 && g_signature.output_count == 1 && !ncclCommInitAll(worlds, 4, NULL));
    for (int replay = 0; replay < 2; replay++)
        tcc_twin_run_ranks(4, live, &(tcc_options){.size = sizeof(tcc_options), .replay_graph = replay});
    for (int rank = 0; rank < 4; rank++) ncclCommDestroy(worlds[rank]);
    return tcc_twin_error() != NULL;
}
PROGRAM
checked() {
    cat > g.yaml << GRAPH
$1
dims: {N: 8}
mesh: [{name: d, size: 2}, {name: p, size: 2}]
inputs: [{name: x, dtype: i32, shape: [N], sharding: [d], microbatch_dim: 0}]
nodes:
  - {name: positive, op: gt, args: [x, 0]}
  - {name: twice, op: mul, args: [x, 2]}
  - {name: y, op: add, args: [twice, 1], stage: 1}
  - {name: small, op: lt, args: [y, 100]}
outputs: [{name: y, sharding: [d]}]
checks: [{name: positive, message: 'negative: 100%s "*/'}, {name: small, message: large}]
GRAPH
}
for form in 'mode: manual' 'pipeline: {axis: p, microbatches: 2}' ''; do
    checked "$form" && build g
    ok cc "${cflags[@]}" checks.c g.o "${libs[@]}" -o checks && ok ./checks
done
ok "$TCC" g.yaml --emit spmd -o spmd.yaml && ok "$TCC" spmd.yaml -o - && said '"large"'

# Padding, which the driver fills with -1, fails no check. Nor do random inputs fail `tcc check`.
values() { echo "{nodes: [{name: x, op: constant, dtype: i32, value: $1}], outputs: [x]}" | "$TCC" run - -o in --device host; }
ok values '[1, 2, 3]' && ok "$TCC" run g.yaml -D N=3 -i in -o out --device host
ok values '[1, 2, 77]' && exits 1 "$TCC" run g.yaml -D N=3 -i in -o never --device host && said "a check failed: large"
ok test ! -e never
checked 'pipeline: {axis: p, microbatches: 2}' && ok "$TCC" check g.yaml -D N=64 --device host

cat > caller.c << 'PROGRAM'
#include "a.h"
#include "b.h"
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    float *p, *q, *y, values[] = {5, 3};
    cudaMalloc((void **)&p, 4), cudaMalloc((void **)&q, 4), cudaMalloc((void **)&y, 4);
    cudaMemcpy(p, values, 4, cudaMemcpyHostToDevice), cudaMemcpy(q, values + 1, 4, cudaMemcpyHostToDevice);
    void *library = argc > 1 ? dlopen(argv[1], RTLD_NOW) : NULL;
    __typeof__(a_create) *create = library ? dlsym(library, "a_create") : (void *)a_create;
    __typeof__(a_run) *run = library ? dlsym(library, "a_run") : (void *)a_run;
    a_plan *plan;
    if (create(&plan, NULL, NULL) || b_run(plan, &(b_args){p, q, y}, 0) != TCC_ERROR_ARGUMENT) return 1;
    puts(tcc_last_error());
    if (run(plan, &(a_args){.p = p, .q = q, .y = y}, 0) || a_wait(plan, 0, 0)) return 1;
    cudaMemcpy(values, y, 4, cudaMemcpyDeviceToHost);
    printf("y is %g\n", *values);
    a_destroy(plan), cudaFree(p), cudaFree(q), cudaFree(y);
}
PROGRAM
binary() {
    echo "{inputs: [{name: $3, dtype: f32, shape: []}, {name: $4, dtype: f32, shape: []}],
        nodes: [{name: y, op: $2, args: [p, q]}], outputs: [y]}" > "$1.yaml" && build "$1"
}
binary a sub p q && binary b add p q && ok cc "${cflags[@]}" -c caller.c
ok cc -rdynamic caller.o a.o b.o "${libs[@]}" -o caller
ok ./caller && said "b_run was given the plan of another graph, 'a'" && said "y is 2"
# A library runs its own graph, though the program has one of that name. The same interface needs no new caller.
binary a mul p q && ok cc -shared a.o -o a.so && ok ./caller ./a.so && said "y is 15"
ok cc caller.o a.o b.o "${libs[@]}" -o caller
binary a sub q p
exits 1 cc caller.o a.o b.o "${libs[@]}" -o caller && said a_run_of_header_
ok cc "${cflags[@]}" caller.c a.o b.o "${libs[@]}" -o caller && ok ./caller && said "y is 2"
summary
