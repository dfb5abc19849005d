/* The waits between lanes. An action must follow, on each other lane, the last one that wrote what it touches or read
 * what it writes; a segment tree for each lane finds that in logarithmic time. A wait that earlier ones imply is left
 * out, so each that remains is needed. Events are reused once their last waiter has been enqueued. */
#include "runtime/plan.h"

/* Over the intervals between the spans' ends. Action numbers only grow, so storing one is taking a maximum. */
typedef struct {
    int whole, anywhere;
} tree_node;

typedef struct {
    tcc_plan *plan;
    int64_t *ends;
    int end_count;
    tree_node *trees[LANES][2]; /* read, written */
    int (*known)[LANES];        /* by action: the last of each lane that is over when it is */
    int *last_waiter;           /* by action */
    int *free_events;
} analysis;

static bool is_ordered(const tcc_span *span) { return span->base != BASE_ADDRESS && span->bytes && !span->unordered; }

/* All bases on one line; no buffer has 2^44 bytes. */
static int64_t place(const tcc_span *span) { return ((int64_t)span->base << 44) + span->offset; }

static int by_value(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static void sort_ends(analysis *a) {
    int count = 0;
    for (int i = 0; i < a->plan->spans.count; i++) {
        const tcc_span *span = &a->plan->spans.items[i];
        if (!is_ordered(span)) continue;
        a->ends[count++] = place(span);
        a->ends[count++] = place(span) + span->bytes;
    }
    qsort(a->ends, (size_t)count, sizeof *a->ends, by_value);
    for (int i = 0; i < count; i++)
        if (!i || a->ends[i] != a->ends[i - 1]) a->ends[a->end_count++] = a->ends[i];
}

static int index_of(const analysis *a, int64_t end) {
    return (int)((const int64_t *)bsearch(&end, a->ends, (size_t)a->end_count, sizeof end, by_value) - a->ends);
}

/* The last action in [first, end), of the node's [low, high). With `action`, also stores that one there. */
static int visit(tree_node *tree, int node, int low, int high, int first, int end, int action) {
    if (end <= low || high <= first) return 0;
    int last = tree[node].anywhere;
    if (action) tree[node].anywhere = action;
    if (first <= low && high <= end) {
        if (action) tree[node].whole = action;
        return last;
    }
    int middle = (low + high) / 2;
    int left = visit(tree, 2 * node, low, middle, first, end, action);
    int right = visit(tree, 2 * node + 1, middle, high, first, end, action);
    return (int)tcc_max(tree[node].whole, tcc_max(left, right));
}

static void find_needs(const analysis *a, int index, int needs[LANES]) {
    const tcc_action *action = &a->plan->actions.items[index];
    needs[a->plan->actions.items[action->after].lane] = action->after;
    for (int i = 0; i < action->span_count; i++) {
        const tcc_span *span = &a->plan->spans.items[action->first_span + i];
        if (!is_ordered(span)) continue;
        int first = index_of(a, place(span)), end = index_of(a, place(span) + span->bytes);
        visit(a->trees[action->lane][span->written], 1, 0, a->end_count, first, end, index);
        for (int lane = 0; lane < LANES; lane++)
            for (int written = !span->written; written < 2 && lane != (int)action->lane; written++) {
                int last = visit(a->trees[lane][written], 1, 0, a->end_count, first, end, 0);
                if (last && last > needs[lane]) needs[lane] = last;
            }
    }
}

/* Leaves in `waits` the actions waited for. The latest need goes first, as it may imply the other. */
static void choose_waits(analysis *a, int index, int previous, int needs[LANES]) {
    tcc_action *action = &a->plan->actions.items[index];
    int *known = a->known[index];
    for (int lane = 0; lane < LANES; lane++)
        known[lane] = previous < 0 ? -1 : a->known[previous][lane], action->waits[lane] = -1;
    known[action->lane] = index;
    for (int round = 0; round < LANES; round++) {
        int latest = 0;
        for (int lane = 1; lane < LANES; lane++)
            if (needs[lane] > needs[latest]) latest = lane;
        int need = needs[latest];
        needs[latest] = -1;
        if (need <= known[latest]) continue;
        action->waits[latest] = need;
        a->last_waiter[need] = index;
        for (int lane = 0; lane < LANES; lane++) known[lane] = (int)tcc_max(known[lane], a->known[need][lane]);
    }
}

static void assign_events(const analysis *a) {
    tcc_plan *plan = a->plan;
    int free_count = 0;
    for (int index = 0; index < plan->actions.count; index++) {
        tcc_action *action = &plan->actions.items[index];
        for (int lane = 0; lane < LANES; lane++) {
            int awaited = action->waits[lane];
            if (awaited < 0) continue;
            action->waits[lane] = plan->actions.items[awaited].event;
            if (a->last_waiter[awaited] == index) a->free_events[free_count++] = action->waits[lane];
        }
        action->event = !a->last_waiter[index] ? -1 : free_count ? a->free_events[--free_count] : plan->event_count++;
    }
}

static tcc_status analyse(analysis *a) {
    size_t count = (size_t)a->plan->actions.count;
    TRY_HOST_MEMORY(a->ends = calloc(2 * (size_t)a->plan->spans.count + 1, sizeof *a->ends));
    TRY_HOST_MEMORY(a->known = calloc(count, sizeof *a->known));
    TRY_HOST_MEMORY(a->last_waiter = calloc(count, sizeof(int)));
    TRY_HOST_MEMORY(a->free_events = calloc(count, sizeof(int)));
    sort_ends(a);
    for (int i = 0; i < 2 * LANES; i++)
        TRY_HOST_MEMORY(a->trees[i / 2][i % 2] = calloc(4 * (size_t)a->end_count + 2, sizeof(tree_node)));
    int last[LANES] = {-1, -1, -1};
    for (int index = 0; index < (int)count; index++) {
        int needs[LANES] = {-1, -1, -1};
        tcc_lane lane = a->plan->actions.items[index].lane;
        find_needs(a, index, needs);
        if (index == (int)count - 1) memcpy(needs, last, sizeof last);
        choose_waits(a, index, last[lane], needs);
        last[lane] = index;
    }
    assign_events(a);
    return TCC_OK;
}

tcc_status tcc_derive_waits(tcc_plan *plan) {
    analysis a = {.plan = plan};
    tcc_status status = analyse(&a);
    for (int i = 0; i < 2 * LANES; i++) free(a.trees[i / 2][i % 2]);
    free(a.ends);
    free(a.known);
    free(a.last_waiter);
    free(a.free_events);
    return status;
}
