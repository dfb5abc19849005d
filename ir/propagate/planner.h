/* The state of propagation. It labels the nodes one axis at a time, with the other axes' labels held fixed, and
 * keeps the estimated time of those labels: each node's work, and each value's reshards. */
#ifndef TCC_IR_PLANNER_H
#define TCC_IR_PLANNER_H

#include "ir/passes.h"
#include "ir/propagate/factors.h"

/* The cost of what must not be: more than any true cost, with room to add it up. */
#define FORBIDDEN_NS ((int64_t)1 << 50)

typedef struct {
    int node, operand;
} Use;

/* A role in which a value is wanted, and by how many. All of them share one reshard. */
typedef struct {
    Role role;
    int count;
} Demand;

/* A node and its value. */
typedef struct {
    Use *uses; /* in the planner's order */
    int use_count;
    int place;         /* in that order */
    int second_result; /* or NO_NODE */
    bool is_pinned, is_weight, is_auto_output;

    /* On the current axis. */
    Role role;
    Vec(Demand) demands;
    int64_t work_ns, combine_ns, shift_ns;                           /* the node's, if the axis cuts nothing */
    int64_t gather_ns, scatter_ns, move_ns, reduce_ns, zero_fill_ns; /* the value's reshards */
    int64_t cost_ns;                                                 /* of those that it needs now */
} Site;

typedef struct {
    const PassContext *context;
    const Graph *graph;
    Shardings *shardings;
    Arena *scratch;
    Site *sites;
    int *order; /* by depth, then by name: unlike the graph's own, it does not follow the file's */
    int axis;
    Label *labels;
    Label *keeping; /* by node: the cut that was chosen so as not to gather a weight, if one was */
} Planner;

typedef struct {
    const Label *labels, *keeping;
} Labelling;

Planner planner_begin(const PassContext *context, Arena *scratch, Shardings *shardings);
/* Turns to an axis, and prices its reshards under the other axes' labels. */
void planner_price(Planner *planner, int axis);
/* Prices the axis's reduce-scatters anew, as if half of their bytes travelled behind other work. */
void planner_hide_scatters(Planner *planner);
/* Forgets the axis's labels, but for the pinned ones. */
void planner_reset(Planner *planner);
Labelling planner_save(const Planner *planner);
void planner_restore(Planner *planner, const Labelling *saved);
/* Returns how much the estimate grows. */
int64_t planner_relabel(Planner *planner, int node, Label label);
/* Communication, and work that ranks repeat. */
int64_t planner_overhead_ns(const Planner *planner);
/* The matmuls' own time, if the axis shares it out evenly. */
int64_t planner_matmul_ns(const Planner *planner);

/* The graph with its weights cut over their `auto_axes`, or if they are `auto` over the axes that nothing uses. */
const Graph *cut_weights(const PassContext *context, const Graph *given, AxisSet annotated);
/* Gives a port the sharding that was left open, and notes it. */
void settle_port(const PassContext *context, const Graph *graph, Port *port, DeclaredSharding chosen);

/* Labels every node, spreading cuts from the pinned ones. Returns whether a weight's cut met another in a matmul. */
bool spread_labels(Planner *planner, bool gather_weights);
/* Moves reshards to where they cost less. */
void improve_labels(Planner *planner);
/* Shards the work that ranks repeat between an all-reduce and the matmuls after it, where that is quicker. */
void scatter_sums(Planner *planner);
/* False for a label of attention that --context-parallel rules out. */
bool context_parallel_allows(const Planner *planner, int node, const Label *label);

#endif
