/* Finding the first NaN and the first infinity: the steps run one at a time, and what each writes is read back. */
#include "runtime/plan.h"

#include <math.h>
#include <tcc_small_float.h>

typedef struct {
    tcc_plan *plan;
    cudaStream_t stream;
    tcc_special *nan, *infinity;
    TCC_LIST(char *) before; /* a copy of each span of the step, or NULL */
} search;

static bool is_searched(const tcc_span *span) { return span->bytes && span->dtype < TCC_I32 && span->is_value; }

static tcc_status read_back(const search *s, const tcc_span *span, char **copy) {
    TRY_HOST_MEMORY(*copy = malloc((size_t)span->bytes));
    TRY_CUDA(
        cudaMemcpyAsync(*copy, tcc_address(s->plan, span), (size_t)span->bytes, cudaMemcpyDeviceToHost, s->stream));
    TRY_CUDA(cudaStreamSynchronize(s->stream));
    return TCC_OK;
}

/* What the step left as it was, such as the gaps of a layout, is not its doing. */
static tcc_status scan(const search *s, const tcc_span *span, const char *before, int step) {
    char *now = NULL;
    tcc_status status = read_back(s, span, &now);
    size_t size = (size_t)tcc_element_bytes(span->dtype);
    for (size_t at = 0; !status && at + size <= (size_t)span->bytes; at += size) {
        uint32_t bits = 0;
        memcpy(&bits, now + at, size);
        double value = tcc_decode_float(span->dtype, bits);
        tcc_special *first = isnan(value) ? s->nan : isinf(value) ? s->infinity : NULL;
        if (first && !first->value && (!before || memcmp(before + at, now + at, size) != 0))
            *first = (tcc_special){span->name, step};
    }
    free(now);
    return status;
}

static tcc_status search_step(search *s, int first, int end) {
    tcc_plan *plan = s->plan;
    const tcc_span *spans = plan->spans.items + plan->actions.items[first].first_span;
    int count = plan->actions.items[end - 1].first_span + plan->actions.items[end - 1].span_count -
                plan->actions.items[first].first_span;
    for (int i = 0; i < count; i++) {
        TCC_APPEND(s->before, NULL);
        if (spans[i].written && is_searched(&spans[i])) TRY(read_back(s, &spans[i], &s->before.items[i]));
    }
    for (int lane = LANE_COMM; lane < LANES; lane++) TRY(tcc_order_streams(plan, s->stream, plan->streams[lane]));
    TRY(tcc_enqueue(plan, first, end, s->stream));
    for (int lane = LANE_COMM; lane < LANES; lane++) TRY(tcc_order_streams(plan, plan->streams[lane], s->stream));
    TRY(tcc_finish_runs(plan, s->stream, plan->options.timeout_ms));
    for (int i = 0; i < count; i++)
        if (s->before.items[i]) TRY(scan(s, &spans[i], s->before.items[i], plan->actions.items[first].step));
    return TCC_OK;
}

static tcc_status search_inputs(const search *s) {
    const tcc_signature *signature = s->plan->program->signature;
    for (int i = 0; i < signature->input_count; i++) {
        const tcc_tensor *input = &signature->tensors[i];
        tcc_span span = {input->name, 0, input->bytes, BASE_ARGUMENTS + i, .is_value = true, .dtype = input->dtype};
        if (s->plan->bases[span.base] && is_searched(&span)) TRY(scan(s, &span, NULL, -1));
    }
    return TCC_OK;
}

tcc_status tcc_plan_find_specials(tcc_plan *plan, const void *const *args, cudaStream_t stream, tcc_special *nan,
                                  tcc_special *infinity) {
    if (plan && plan->buckets)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "a bucket's padding may hold NaN; to find one, fix the sizes with -D");
    TRY(tcc_bind_arguments(plan, args));
    *nan = *infinity = (tcc_special){0};
    search s = {plan, stream, nan, .infinity = infinity};
    tcc_status status = search_inputs(&s);
    for (int first = 0, end = 0; !status && first < plan->actions.count; first = end) {
        while (end < plan->actions.count && plan->actions.items[end].step == plan->actions.items[first].step) end++;
        status = search_step(&s, first, end);
        while (s.before.count) free(s.before.items[--s.before.count]);
    }
    free((void *)s.before.items);
    if (status) tcc_break_plan(plan);
    return status;
}
