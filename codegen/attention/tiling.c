/* Which kernels run an attend op, and their tiles. Each header asserts that it lays out shared memory as is done here.
 */
#include "codegen/attention/attention.h"

enum {
    WARP_ROWS = 16,
    MOST_WARPS = 4,
    LARGEST_KEY = 1024, /* going forward, when queries and keys are only read from shared memory */
    SURVEY_BYTES = 128,
    STATISTICS_BYTES = 12, /* of a query */
    LEAST_SHARED_KEYS = 256,
    MOST_SPLITS = 64,
    DECODE_WARPS = 8,
    DECODE_KEYS = 16, /* that a warp takes at a time */
    HOPPER_ROWS = 128,
    HOPPER_WARPS = 12,
};

Attention attention_of(const Graph *graph, const Node *node) {
    const int64_t *q = graph_arg(graph, node, AT_Q)->shape.dims, *v = graph_arg(graph, node, AT_V)->shape.dims;
    return (Attention){node, q[0], q[1], v[1], q[2], v[2], q[3], v[3], .dtype = graph_arg(graph, node, AT_Q)->dtype};
}

static int row_bytes(const Attention *a, int64_t size) { return (int)round_up(size, 16) * dtype_bytes(a->dtype) + 16; }

/* Before the keys are split. False if no tile fits. */
static bool tile_walk(const Target *target, const Attention *a, AttentionTiling *t) {
    int64_t queries = group_queries(a);
    bool owns_keys = is_by_key(a->node->op), forward = a->node->op == OP_ATTEND;
    if (a->qk_size > (forward ? LARGEST_KEY : LARGEST_HEAD) || a->v_size > LARGEST_HEAD ||
        max64(queries, a->keys) > INT32_MAX / 2)
        return false;
    int64_t own = owns_keys ? a->keys : queries, other = owns_keys ? queries : a->keys;
    int64_t held = forward ? a->v_size : a->qk_size + owns_keys * a->v_size; /* twice a thread's accumulators */
    bool is_cramped = a->dtype == DT_F32 || (a->node->attrs->masked && held > LARGEST_HEAD); /* for registers */
    *t = (AttentionTiling){.warps = (int)min64(MOST_WARPS, ceil_div(own, WARP_ROWS)), .stages = 2};
    t->parts = held > LARGEST_HEAD && a->tensors[AT_SECOND_RESULT].node != NO_NODE ? 2 : 1;
    t->tile_rows = held <= (forward ? 128 : 64) && a->dtype != DT_F32 ? 64
                   : held <= 128 || forward                           ? 32
                   : owns_keys && is_cramped                          ? 16
                                                                      : 32;
    while (t->tile_rows > WARP_ROWS && t->tile_rows / 2 >= other) t->tile_rows /= 2;
    for (;;) {
        int both = row_bytes(a, a->qk_size) + row_bytes(a, a->v_size);
        t->shared_bytes = SURVEY_BYTES + t->warps * WARP_ROWS * (forward ? row_bytes(a, a->qk_size) : both) +
                          t->stages * t->tile_rows * (both + STATISTICS_BYTES * owns_keys);
        if (sums_in_bins(a->node->op))
            t->shared_bytes += (int)a->node->shape.dims[3] * t->warps * 64 * 4 / bin_sharers(a);
        t->blocks = ceil_div(own, (int64_t)t->warps * WARP_ROWS) * t->parts * a->groups * a->batch;
        if (t->shared_bytes <= target->shared_bytes_per_block) return t->blocks <= INT32_MAX;
        if (t->tile_rows > WARP_ROWS)
            t->tile_rows /= 2;
        else if (t->warps > 1)
            t->warps /= 2;
        else if (--t->stages == 0)
            return false;
    }
}

bool attention_fits(const Target *target, const Graph *graph) {
    FOR_EACH (node, graph->nodes) {
        if (node_class(node) != CLASS_ATTENTION) continue;
        Attention a = attention_of(graph, node);
        if (node->op == OP_ATTEND) a.v_size = values_at_once(a.v_size);
        if (!tile_walk(target, &a, &a.portable)) return false;
    }
    return true;
}

/* As many as there is room for, but the block that merges them should not read more than any of them did. */
static int key_splits(const Attention *a, int64_t room, int64_t least_keys, int64_t rows) {
    int splits = (int)max64(1, min64(min64(room, a->keys / least_keys), MOST_SPLITS));
    while (splits > 1 && rows * splits * splits > a->keys) splits--;
    return splits;
}

static int walk_splits(const Target *target, const Attention *a, const AttentionTiling *t) {
    if (a->node->op != OP_ATTEND || t->blocks >= target->sms) return 1;
    int64_t on_an_sm = max64(1, min64(MOST_WARPS / t->warps, target->shared_bytes_per_sm / t->shared_bytes));
    return key_splits(a, target->sms * on_an_sm / t->blocks, min64(LEAST_SHARED_KEYS, 4 * (int64_t)t->tile_rows),
                      min64(group_queries(a), (int64_t)t->warps * WARP_ROWS));
}

/* The blocks run in waves of one an SM. Half a wave draws all of the memory's speed, and a wave's start and end cost
 * about as much as one step of each warp. That fits the prototype's times on an H100. */
static int decoder_splits(const Target *target, const Attention *a, int64_t units) {
    int64_t step = (int64_t)DECODE_WARPS * DECODE_KEYS, least = INT64_MAX;
    int best = 1;
    for (int splits = key_splits(a, MOST_SPLITS, step, group_queries(a)); splits; splits--) {
        int64_t blocks = units * splits, last_wave = blocks % target->sms;
        int64_t busy = blocks - last_wave + (last_wave ? max64(last_wave, target->sms / 2) : 0);
        int64_t cost = busy * ceil_div(a->keys, splits) + round_up(blocks, target->sms) * step;
        if (cost <= least) least = cost, best = splits;
    }
    return best;
}

static bool tile_decoder(const Plan *plan, const Attention *a, AttentionTiling *t) {
    int64_t rows = group_queries(a), halves = ceil_div(rows, 8), units = a->batch * a->groups, pitch;
    int64_t registers = (a->qk_size + a->v_size + halves * a->v_size) / 4; /* for 16 keys and the sums */
    if (a->node->op != OP_ATTEND || a->dtype == DT_F32 || !a->aligned || halves > 2 || registers > 192 ||
        a->qk_size > LARGEST_HEAD || a->qk_size % 32 || a->v_size % 64 || a->keys <= 2 * DECODE_KEYS)
        return false;
    for (int i = AT_K; i <= AT_V; i++)
        if (run_of_rows(plan, &a->tensors[i], &pitch) % DECODE_KEYS || pitch > INT32_MAX / DECODE_KEYS) return false;
    *t = (AttentionTiling){true, DECODE_WARPS, .tile_rows = DECODE_KEYS};
    t->parts = decoder_splits(plan->target, a, units);
    t->shared_bytes = (int)(16 + 16 * halves * (a->qk_size | 32) + DECODE_WARPS * rows * (a->v_size + 2) * 4);
    t->blocks = units * t->parts;
    return t->shared_bytes <= plan->target->shared_bytes_per_block;
}

void tile_portable(const Plan *plan, Attention *a) {
    if (tile_decoder(plan, a, &a->portable)) return;
    tile_walk(plan->target, a, &a->portable);
    int splits = walk_splits(plan->target, a, &a->portable);
    a->portable.parts *= splits;
    a->portable.blocks *= splits;
}

const char *hopper_obstacle_in_sizes(const Target *target, const Attention *a) {
    int64_t largest = max64(a->qk_size, a->v_size);
    AttentionTiling walk;
    tile_walk(target, a, &walk);
    if (sums_in_bins(a->node->op)) return "it makes no gradient of a bias";
    if (a->dtype == DT_F32) return "it is for bf16 and f16";
    if (largest <= 32) return "it is for heads of more than 32 values";
    if (largest > LARGEST_HEAD) return "it is for heads of up to 256 values";
    if (largest > 128 && a->node->op != OP_ATTEND) return "its backward pass is for heads of up to 128 values";
    if (a->queries < 32) return "a head has too few queries for its tiles";
    if (walk_splits(target, a, &walk) >= 8) return "the queries alone would leave most SMs idle";
    return NULL;
}

static const char *hopper_obstacle(const Plan *plan, const Attention *a) {
    const char *obstacle = hopper_obstacle_in_sizes(plan->target, a);
    if (obstacle) return obstacle;
    if (!a->aligned) return "rows are not aligned to 16 bytes";
    Boxes boxes;
    for (int i = 0; i < attention_tensors(a->node) && i <= AT_DOUT; i++)
        if (!find_boxes(plan, &a->tensors[i], &boxes))
            return "the copy engine needs rows that do not overlap, evenly spaced in runs of 8";
    return NULL;
}

void tile_hopper(const Plan *plan, Attention *a) {
    if (!uses_hopper(plan) || (a->no_hopper = hopper_obstacle(plan, a))) return;
    bool owns_keys = a->node->op == OP_ATTEND_DKV, forward = a->node->op == OP_ATTEND;
    int qk_row = 2 * (int)round_up(a->qk_size, 64), v_row = a->v_size > 128 ? 512 : 2 * (int)round_up(a->v_size, 64);
    AttentionTiling *t = &a->hopper;
    *t = (AttentionTiling){.warps = HOPPER_WARPS, .parts = 1};
    bool changes_scores = a->node->attrs->biased || a->node->attrs->softcap || !(a->node->attrs->scale > 0);
    bool is_cramped = forward ? max64(qk_row, v_row) > 384 : changes_scores || (owns_keys && qk_row + v_row > 256);
    t->tile_rows = is_cramped ? 64 : 128; /* for registers */
    int stage_bytes = t->tile_rows * (qk_row + v_row);
    t->stages = forward || stage_bytes > 32 << 10 ? 2 : 4;
    t->shared_bytes = 1024 + HOPPER_ROWS * (qk_row + !forward * v_row) +
                      t->stages * (stage_bytes + owns_keys * t->tile_rows * STATISTICS_BYTES) + 128;
    t->blocks = a->batch * (owns_keys ? a->groups : a->heads) * ceil_div(owns_keys ? a->keys : a->queries, HOPPER_ROWS);
}
