/* The graph IR. One form serves the user's graph, the graph of core ops and one rank's program.
 * Nodes stand in an order in which each follows its operands, and refer to each other by index. */
#ifndef TCC_IR_GRAPH_H
#define TCC_IR_GRAPH_H

#include "ir/op.h"
#include "ir/type.h"
#include "lib/diag.h"

enum { MAX_AXES = 8, NO_NODE = -1 };

typedef enum { BALANCE_NONE, BALANCE_HEAD_TAIL, BALANCE_INPUT } Balance;

typedef struct {
    const char *name;
    int size;
    Balance balance;
    int balance_input; /* index into Graph.inputs */
} Axis;

typedef struct {
    int count;
    Axis axes[MAX_AXES];
} Mesh;

/* Mesh axes by index, major first. */
typedef struct {
    int8_t count, axes[MAX_AXES];
} AxisList;

/* A sharding as a file states it. Propagation has a stronger form of its own. */
typedef struct {
    bool is_auto;
    AxisList dims[MAX_FILE_DIMS];
    AxisList partial;
    AxisList auto_axes; /* those that the compiler may add to a dim */
    Pos pos;
} DeclaredSharding;

/* The ranks that take part in a collective: those that differ only along `axes`, or else the lists in `ranks`. */
typedef struct {
    AxisList axes;
    int size;         /* members of one group */
    const int *ranks; /* NULL, or every rank of the mesh, group after group */
} Group;

/* How much of a padded dim is real on this rank: clamp(total - position * block, 0, block), where position is the
 * rank's over `axes`. total == 0 means that all of it is real. */
typedef struct {
    int64_t total, block;
    AxisList axes;
} Extent;

/* Part of an exchange: rows along dim 0 that go from one member of the group to another, or to itself. */
typedef struct {
    int from, to;
    int64_t from_row, to_row, rows;
} Transfer;

/* A contraction, as an einsum over numbered labels. Each label is in at least two of a, b and the result, once in
 * each, and has one size. */
typedef struct {
    int8_t a[MAX_DIMS], b[MAX_DIMS], result[MAX_DIMS];
    int8_t result_rank;
    int8_t extent_label; /* the contracted label to which `extent` applies */
    Extent extent;
} Contraction;

typedef enum { REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_MEAN } ReduceOp;

/* What an op needs beyond its operands and its result's type. Dim indices are never negative, defaults are filled in,
 * and fields that an op does not use are zero. */
typedef struct Attrs {
    int dim;                        /* also all_to_all's split_dim */
    int concat_dim;                 /* all_to_all */
    uint32_t dims;                  /* reductions, argmax included: a bit for each reduced dim.
                                     * A rank's grouped op: one for each mesh axis of its group that also cuts the rows */
    bool keepdim;                   /* reductions */
    bool soft;                      /* a pass made it: a cast that need not round, a pad of any values, a chunk */
    bool literal;                   /* constant that was a number in `args`: keeps f32 precision in a 16-bit dtype */
    bool tanh;                      /* gelu */
    bool causal, masked, biased;    /* attention */
    bool descending;                /* sorts */
    Distribution distribution;      /* random */
    bool has_min, has_max;          /* clamp */
    int8_t perm[MAX_DIMS];          /* transpose */
    int64_t start, step;            /* slice; pad's `before` is in start. The result's shape gives the other end */
    int64_t correction;             /* var */
    int index;                      /* result, call: which one */
    int root;                       /* reduce, broadcast */
    ReduceOp reduce;                /* collectives, accumulate */
    double eps, scale, softcap;     /* norms; attention, where a softcap of 0 is none */
    Scalar min, max;                /* clamp */
    Scalar value;                   /* constant that fills its shape; pad */
    const Scalar *values;           /* constant with a value for each element, row-major; else NULL */
    const Contraction *contraction; /* contract, einsum */
    int64_t sizes[3];               /* route: its first in Routing. A rank's grouped op: all ranks' groups */
    const struct Callee *callee;    /* call */
    Group group;                    /* collectives, axis_index */
    int transfer_count;
    const Transfer *transfers; /* exchange; permute uses only `from` and `to` */
} Attrs;

/* When a node of a pipelined program runs. Without a pipeline, everything is in SECTION_BEFORE. */
typedef enum { SECTION_BEFORE, SECTION_FORWARD, SECTION_BACKWARD, SECTION_AFTER, SECTION_COUNT } Section;

typedef struct Node {
    Op op;
    Dtype dtype;
    Shape shape;
    int arg_count;
    const int *args;
    const Attrs *attrs; /* never NULL once in a graph; shared, so never changed in place */
    const char *name;   /* the user's node that this one is, or that it helps to compute. Not unique after read */
    Pos pos;
    const DeclaredSharding *sharding; /* the user's constraint, or NULL */
    const char *why;                  /* collectives: the sentence for `explain` */
    int instance;                     /* equal nodes merge only if these are equal too; recomputed copies differ */
    int root;                         /* the node above any chain of views, or this one; graph_add sets it */
    int serial;                       /* in the lowered program, by which its several plans are compared */
    int stage;
    Section section;
    bool recompute, backward;
} Node;

/* How `tcc check` draws an input: x-range, x-values and x-sorted. With x-unused, nothing need read it. */
typedef struct {
    bool has_range, sorted, unused;
    double low, high;
    int value_count;
    const Scalar *values;
} InputHints;

/* An input or an output. In a manual-mode graph its node has the shape of one rank's padded block. */
typedef struct {
    const char *name;
    int node;
    Dtype dtype;
    Shape shape; /* global */
    DeclaredSharding sharding;
    bool has_strides;               /* else the block is dense, in the order of `layout` */
    int8_t layout[MAX_FILE_DIMS];   /* outermost first; always filled in */
    int64_t strides[MAX_FILE_DIMS]; /* in elements */
    int alias;                      /* outputs: index into Graph.inputs, or -1 */
    int like;                       /* outputs: 1 + the index of the input whose sharding it has, or 0 */
    int microbatch_dim;             /* inputs: or -1 */
    InputHints hints;
    const char *message; /* of a check; NULL for any other port */
    Pos pos;
} Port;

/* The input whose sharding an output has, or -1. */
static inline int input_followed_by(const Port *output) { return output->like ? output->like - 1 : output->alias; }

typedef struct {
    bool enabled, gpipe;
    int axis, microbatches;
} Pipeline;

/* The name of a call, a repeat or a formula whose value is a node of another name. */
typedef struct {
    const char *name, *node;
} OtherName;

typedef struct Graph {
    Arena *arena;
    const char *name;
    Mesh mesh;
    bool manual;
    Pipeline pipeline;
    Vec(Node) nodes;
    Vec(Port) inputs;
    Vec(Port) outputs;
    Vec(Port) checks;            /* only a node and a message. Passes carry them as outputs: checks.h */
    const struct Sizing *sizing; /* or NULL. With one, the shapes are those of the largest sizes */
    Vec(const char *) included;  /* the paths of the other files that it was read from */
    Vec(OtherName) other_names;
} Graph;

/* Appends a node whose type is already set, copying its `args`. NULL attrs become all zeros. Pointers to nodes do not
 * survive it. */
int graph_add(Graph *graph, Node node);
void graph_set_root(Graph *graph, int index); /* for a pass that renumbers nodes in place */
/* A graph with the same name, mesh, pipeline and ports and no nodes, for a pass to fill. */
Graph *graph_like(Arena *arena, const Graph *graph);
/* Frees the lists of a graph that a pass has replaced. What its nodes point to stays, since the new ones share it. */
void graph_release(const Graph *graph);
int *graph_count_users(Arena *arena, const Graph *graph); /* by node; an output is one too */
static inline Node *graph_node(const Graph *graph, int index) { return &graph->nodes.items[index]; }
static inline Node *graph_arg(const Graph *graph, const Node *node, int i) { return graph_node(graph, node->args[i]); }
static inline bool adds_by_index(const Node *node) { return node->op == OP_INDEX_ADD || node->op == OP_SCATTER_ADD; }
/* Its result is its first operand, but for some elements. */
static inline bool is_update(const Node *node) {
    return adds_by_index(node) || node->op == OP_SCATTER || node->op == OP_DYNAMIC_UPDATE;
}
/* No pass may split one of its dims in two. */
static inline bool has_fixed_ranks(const Node *node) {
    return op_table[node->op].class == CLASS_CALL || op_table[node->op].class == CLASS_GROUPED;
}
static inline int64_t node_bytes(const Node *node) { return shape_elements(&node->shape) * dtype_bytes(node->dtype); }

int mesh_ranks(const Mesh *mesh);
int mesh_stride(const Mesh *mesh, int axis); /* ranks between neighbours along it */
bool axes_equal(const AxisList *a, const AxisList *b);
int axes_size(const Mesh *mesh, const AxisList *axes);
int axes_position(const Mesh *mesh, const AxisList *axes, int rank);
bool shardings_equal(const DeclaredSharding *a, const DeclaredSharding *b); /* but for what is left to `auto` */
int group_position(const Mesh *mesh, const Group *group, int rank);
int group_rank(const Mesh *mesh, const Group *group, int rank, int position); /* a rank in `rank`'s group */

Shape port_local_shape(const Mesh *mesh, const Port *port);
void port_strides(const Mesh *mesh, const Port *port, int64_t strides[MAX_FILE_DIMS]); /* of a rank's buffer */

/* The inputs, and then the outputs. */
static inline int port_count(const Graph *graph) { return graph->inputs.count + graph->outputs.count; }

static inline Port *port_at(const Graph *graph, int i) {
    return i < graph->inputs.count ? &graph->inputs.items[i] : &graph->outputs.items[i - graph->inputs.count];
}

#endif
