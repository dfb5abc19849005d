/* The `replay_graph` option. A graph freezes its pointers, so the plan keeps one for each of the last few sets. */
#include "runtime/plan.h"

enum { KEPT_GRAPHS = 4 };

struct tcc_graphs {
    int next;
    cudaGraphExec_t graphs[KEPT_GRAPHS];
    uintptr_t arguments[]; /* a row for each */
};

static tcc_status capture(tcc_plan *plan, cudaGraphExec_t *executable) {
    cudaStream_t stream = plan->streams[LANE_MAIN];
    cudaGraph_t graph = NULL;
    TRY_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    tcc_status status = tcc_enqueue(plan, 0, plan->actions.count, stream);
    cudaError_t ended = cudaStreamEndCapture(stream, &graph);
    if (!status) status = tcc_check_cuda(ended, "cudaStreamEndCapture");
    if (!status)
        status = tcc_check_cuda(cudaGraphInstantiate(executable, graph, cudaGraphInstantiateFlagUseNodePriority),
                                "cudaGraphInstantiate");
    if (graph) cudaGraphDestroy(graph);
    return status;
}

/* NCCL's calls must come from captures that all ranks made together, and no rank knows whether the others' pointers
 * have moved. */
tcc_status tcc_check_replay(const tcc_plan *plan) {
    if (!plan->graphs || !plan->messages.count || plan->ranks == 1 || plan->options.replay_graph == TCC_REPLAY_TOGETHER)
        return TCC_OK;
    for (int i = 0; i < plan->tensor_count; i++)
        if (plan->graphs->arguments[i] != plan->bases[BASE_ARGUMENTS + i])
            return tcc_fail(TCC_ERROR_ARGUMENT,
                            "the argument '%s' has moved since the graph was captured. Keep it in place, or move "
                            "arguments on all ranks alike and set replay_graph to TCC_REPLAY_TOGETHER",
                            plan->program->signature->tensors[i].name);
    return TCC_OK;
}

tcc_status tcc_replay(tcc_plan *plan, cudaStream_t stream) {
    size_t count = (size_t)plan->tensor_count, bytes = sizeof(uintptr_t) * count, at = 0;
    if (!plan->graphs) TRY_HOST_MEMORY(plan->graphs = calloc(1, sizeof *plan->graphs + KEPT_GRAPHS * bytes));
    struct tcc_graphs *kept = plan->graphs;
    const uintptr_t *arguments = plan->bases + BASE_ARGUMENTS;
    while (at < KEPT_GRAPHS && (!kept->graphs[at] || memcmp(kept->arguments + at * count, arguments, bytes) != 0)) at++;
    if (at == KEPT_GRAPHS) {
        at = (size_t)kept->next;
        kept->next = (kept->next + 1) % KEPT_GRAPHS;
        if (kept->graphs[at]) cudaGraphExecDestroy(kept->graphs[at]);
        kept->graphs[at] = NULL;
        memcpy(kept->arguments + at * count, arguments, bytes);
        TRY(capture(plan, &kept->graphs[at]));
    }
    TRY_CUDA(cudaGraphLaunch(kept->graphs[at], stream));
    return TCC_OK;
}

void tcc_free_graphs(tcc_plan *plan) {
    for (int i = 0; plan->graphs && i < KEPT_GRAPHS; i++)
        if (plan->graphs->graphs[i]) cudaGraphExecDestroy(plan->graphs->graphs[i]);
    free(plan->graphs);
    plan->graphs = NULL;
}
