/* Deals runs of a sequence to the ranks, so that each has as much causal attention to do within packed documents.
 *
 * A run is one tile of the attention kernel, and costs the tiles of keys that it sees. The dearest go first, each to
 * the rank with the least so far; then the busiest and the idlest rank trade runs for as long as that helps. */
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/each.h"

#include <stdlib.h>

enum { LONGEST_RUN = 64 };

typedef struct {
    int64_t cost;
    int index, rank;
} run;

typedef struct {
    int64_t cost;
    int runs;
} hand;

static bool add_costs(const int64_t *lengths, int documents, int sequence, int size, run *runs) {
    int64_t start = 0;
    for (int d = 0; d < documents; d++) {
        if (lengths[d] < 0 || lengths[d] > sequence - start) return false;
        int64_t end = start + lengths[d];
        for (int64_t r = (start + size - 1) / size; r * size < end; r++) runs[r].cost += r - start / size + 1;
        start = end % sequence;
    }
    return documents > 0 && !start;
}

static int dearest_first(const void *a, const void *b) {
    const run *x = a, *y = b;
    return x->cost != y->cost ? (x->cost < y->cost ? 1 : -1) : x->index - y->index;
}

static int by_rank(const void *a, const void *b) {
    const run *x = a, *y = b;
    return x->rank != y->rank ? x->rank - y->rank : x->index - y->index;
}

static void deal(run *runs, int count, hand *hands, int ranks) {
    qsort(runs, (size_t)count, sizeof *runs, dearest_first);
    TCC_FOR_EACH (next, runs, count) {
        int to = 0;
        while (hands[to].runs == count / ranks) to++;
        for (int rank = to; rank < ranks; rank++)
            if (hands[rank].runs < count / ranks && hands[rank].cost < hands[to].cost) to = rank;
        next->rank = to;
        hands[to] = (hand){hands[to].cost + next->cost, hands[to].runs + 1};
    }
    qsort(runs, (size_t)count, sizeof *runs, by_rank);
}

/* The runs of a rank stand together. */
static bool trade(run *runs, int each, hand *hands, int ranks) {
    int most = 0, least = 0;
    for (int rank = 0; rank < ranks; rank++) {
        if (hands[rank].cost > hands[most].cost) most = rank;
        if (hands[rank].cost < hands[least].cost) least = rank;
    }
    int64_t gap = hands[most].cost - hands[least].cost, best = gap;
    run *given = NULL, *taken = NULL, *busy = runs + (size_t)most * each, *idle = runs + (size_t)least * each;
    for (run *a = busy; a < busy + each && best > 1; a++)
        TCC_FOR_EACH (b, idle, each) {
            int64_t left = llabs(gap - 2 * (a->cost - b->cost));
            if (left >= best) continue;
            best = left;
            given = a;
            taken = b;
        }
    if (!given) return false;
    hands[most].cost -= given->cost - taken->cost;
    hands[least].cost += given->cost - taken->cost;
    run kept = *given;
    *given = (run){taken->cost, taken->index, most};
    *taken = (run){kept.cost, kept.index, least};
    return true;
}

bool tcc_balanced_order(const int64_t *lengths, int documents, int sequence, int ranks, int32_t *order) {
    if (sequence < 1 || ranks < 1 || sequence % ranks)
        return tcc_checkpoint_fail("a sequence of %d does not divide among %d ranks", sequence, ranks);
    int size = LONGEST_RUN;
    while (sequence / ranks % size) size /= 2;
    int count = sequence / size;
    run *runs = calloc((size_t)count, sizeof *runs);
    hand *hands = calloc((size_t)ranks, sizeof *hands);
    bool fits = runs && hands && add_costs(lengths, documents, sequence, size, runs);
    if (fits) {
        for (int i = 0; i < count; i++) runs[i].index = i;
        deal(runs, count, hands, ranks);
        while (trade(runs, count / ranks, hands, ranks)) {
        }
        qsort(runs, (size_t)count, sizeof *runs, by_rank);
        for (int i = 0; i < sequence; i++) order[i] = runs[i / size].index * size + i % size;
    } else {
        tcc_checkpoint_fail("%s", runs && hands ? "the documents do not fill whole rows" : "out of memory");
    }
    free(runs);
    free(hands);
    return fits;
}
