/* The plan for one rank, as the passes of this folder fill it in. compile.c has their order. */
#ifndef TCC_CODEGEN_PLAN_H
#define TCC_CODEGEN_PLAN_H

#include "codegen/compile.h"
#include "codegen/layout/strides.h"
#include "lib/map.h"

#define LL(x) ((long long)(x)) /* for %lld */

enum { MAX_STEP_BUFFERS = 24, MAX_MATMUL_LOOPS = 3, MAX_PEERS = 16, NO_BUFFER = 0 };
enum { HOPPER_SHARED_BYTES = 227 << 10 };

typedef enum { SPACE_NONE, SPACE_ARGUMENT, SPACE_WORKSPACE, SPACE_SYMMETRIC, SPACE_COUNTERS, SPACE_CONSTANT } Space;

typedef struct {
    const char *name;
    Space space;
    int64_t bytes;
    int node;                  /* the value that it was made for, or NO_NODE for a kernel's scratch */
    int argument;              /* SPACE_ARGUMENT */
    int64_t microbatch_stride; /* for one microbatch's part of an input: bytes to the next; else 0 */
} Buffer;

typedef struct Step Step;
typedef struct Site Site;
typedef struct Nest Nest;
typedef struct HopperMatmul HopperMatmul;
typedef struct Buckets Buckets;
typedef struct Grouping Grouping;
typedef struct Exchange Exchange;
typedef struct ThinMatmul ThinMatmul;
typedef struct Attention Attention;

typedef enum {
    MADE_INLINE,    /* computed again inside each kernel that needs it */
    MADE_BEFORE,    /* an input or a table of constants */
    MADE_IN_KERNEL, /* computed once, by one kernel. It needs a buffer only if another step reads it */
    MADE_BY_STEP,   /* by a matmul, a collective or an attention kernel */
    MADE_ABSORBED,  /* exists only inside a matmul's epilogue */
} Made;

typedef enum { STRATEGY_NONE, STRATEGY_RING, STRATEGY_PEER, STRATEGY_KERNEL } Strategy;

/* Scratch for one pass over the walks of a nest. */
typedef struct {
    int readers, first_read;
    bool written;
} Seen;

/* What the plan knows of one node. */
typedef struct {
    Made made;
    int buffer;
    const Layout *layout; /* in its buffer; without one, the order that would suit it */
    int users, last_user;
    int readers;     /* the nests that read it, before any are fused */
    int second;      /* the node for its second result, if that is used; else 0 */
    int lent_by;     /* the use that passed its buffer up to this node, or NO_NODE */
    int held_by;     /* the operand of a sum over peers: the node whose buffer has it, laid out as `layout` */
    int next_copy;   /* a chain of the uses that hold this value in other layouts */
    bool rounded;    /* a 16-bit value that may not stay in f32, since it is stored or compared */
    bool quick;      /* an exp whose last bits no result shows */
    bool unrolled;   /* a reduction over so few elements that one thread does it */
    bool over_peers; /* an all-reduce that a kernel does itself, by reading each member's operand */
    bool alone;      /* fuses with nothing */
    bool updates;    /* writes only some elements of a buffer that already holds the rest */
    Seen seen;
    Step *step;
    Site *site;
    Strategy strategy; /* of a collective that has no site */
    const char *note;  /* for `explain`: why it is copied, or not overlapped */
} Value;

/* A node that has a buffer, seen through views. */
typedef struct {
    int node;
    Layout layout;
} Operand;

/* Collectives and the contractions that are to run as one step with them. */
struct Site {
    bool scatters;
    Strategy strategy;
    int64_t matmuls_ns; /* were they not cut */
    Step *step;
    const char *why;
};

/* One way to plan overlap. `auto` tries several: overlap/approach.c. */
typedef struct {
    Overlap strategy;          /* for every site that it can serve, or OVERLAP_AUTO for the quickest at each */
    const int64_t *exposed_ns; /* as in PassContext, or NEVER_OVERLAP */
} Approach;
enum { NEVER_OVERLAP = -1 };

typedef enum { MM_A, MM_B, MM_D, MM_C, MM_BIAS, MM_SCALE_A, MM_SCALE_B, MM_OPERANDS } MatmulOperand;

typedef struct {
    int64_t offset, row, column, batch;
} Matrix;

typedef struct {
    int64_t count, strides[MM_OPERANDS];
} MatmulLoop;

/* The runtime's tcc_matmul, with nodes for buffers. */
typedef struct {
    int node;                 /* the contraction */
    int holders[MM_OPERANDS]; /* NO_NODE where there is none */
    int64_t m, n, k, batch;
    Matrix matrices[MM_C + 1];
    bool gelu, row_scales, accumulates;
    bool swapped; /* a is the second operand of the contraction */
    Extent extent;
    MatmulLoop slots, pieces, loops[MAX_MATMUL_LOOPS];
    int loop_count;
    const Grouping *grouping; /* with one, it is no library call */
} Matmul;

typedef struct {
    int node, source;
    bool keeps_own_slot;
} Collective;

/* One launch of a generated kernel. */
typedef struct {
    int64_t blocks;
    int threads, shared_bytes;
    int read_count, buffer_count;
    int buffers[MAX_STEP_BUFFERS];
    bool takes_place, awaits;
    int cluster;   /* blocks in one, or 0 */
    int peer_sum;  /* as in its step */
    bool finishes; /* the second stage of the launch before it */
    int kernel;    /* index into Plan.kernels */
    int64_t bytes_read, bytes_written;
} Launch;

typedef struct {
    const char *name, *text;
    const char *header; /* that it needs beyond tcc_kernels.cuh, or NULL */
    const char *maps;   /* Hopper's: the rows of its tcc_map table, perhaps none; else NULL */
    Launch launch;      /* the first of its launches; all have its geometry */
    uint64_t fingerprint;
} Kernel;

/* kinds.h has a row for each. */
typedef enum {
    STEP_KERNEL,
    STEP_MATMUL,
    STEP_COLLECTIVE,
    STEP_COLLECTIVE_MATMUL,
    STEP_ATTENTION,
    STEP_THIN_MATMUL,
    STEP_ADD_ROWS,
    STEP_LINES,
    STEP_CALL,
    STEP_GROUPED_MATMUL,
    STEP_ROUTING,
    STEP_KINDS
} StepKind;

typedef Vec(Step *) StepVec;

/* The neighbour that a kernel would most have gained from joining, and why it did not. */
typedef struct {
    Step *from;
    const char *why;
} Apart;

struct Step {
    StepKind kind;
    int id;   /* index into Plan.steps, until they are scheduled */
    int node; /* gives it its name, stage and section */
    Vec(Matmul *) matmuls;
    Vec(Collective) collectives;
    Site *site;
    Strategy strategy;           /* of its collectives */
    int peer_sum;                /* a kernel's all-reduce over peers, or 0 */
    Vec(Nest *) nests;           /* independent of each other; each takes some blocks of the launch */
    Vec(HopperMatmul *) hoppers; /* if any, together they do all its work */
    Attention *attention;
    ThinMatmul *thin;
    Exchange *exchange;
    Vec(Launch) launches;
    Vec(Launch) fallbacks; /* where the launches are Hopper's: what other GPUs run instead, after the library calls */
    IntVec reads, writes;  /* nodes that have buffers */
    StepVec before, after; /* the steps that it depends on, and those that depend on it */
    int level;             /* greater than that of each step before it */
    Step *merged_into;
    int64_t start_ns, duration_ns;
    int steps_beside; /* the later ones that begin before this transfer is over */
    Apart apart;
};

/* Some of a stage's steps, for one microbatch. */
typedef struct {
    int first, count, microbatch;
    int64_t start_ns;
} Turn;

/* A buffer as one stage has it. */
typedef struct {
    int buffer;
    int64_t offset;
    bool is_kept;            /* from one turn to another */
    int copies;              /* one for each microbatch in flight; 0 for a plain buffer */
    int first_use, last_use; /* positions among the stage's steps */
} Placement;

typedef struct {
    StepVec steps;
    Vec(Turn) turns;
    Vec(Placement) buffers;
    int64_t bytes[SPACE_CONSTANT + 1]; /* of each space */
    Totals totals;
} Stage;

/* How far the plan goes to fit --memory-limit: each is tried if those before it were not enough. */
typedef enum {
    THRIFT_NONE,
    THRIFT_WEIGHTS,
    THRIFT_ACTIVATIONS,
    THRIFT_NO_PREFETCH,
    THRIFT_MOST = THRIFT_NO_PREFETCH
} Thrift;

struct Plan {
    Arena *arena;
    Arena scratch; /* for one nest or kernel at a time; reset after each */
    Diag *diag;
    CompileOptions options;
    const Target *target;
    const Graph *spmd;    /* as partitioned */
    const Graph *lowered; /* the same, with collectives as NCCL has them */
    Graph *graph;         /* what the values describe */
    Value *values;
    bool *read_ahead;     /* for each input: what is picked from it is stored, so that its updates can work in place */
    bool *copied_aliases; /* for each output: it cannot be written in place, so it goes through the workspace */
    Approach approach;
    Thrift thrift;
    bool again;     /* a pass has learnt something that an earlier one needs */
    Map layout_ids; /* equal layouts are kept once */
    Vec(const Layout *) layouts;
    Vec(Buffer) buffers;
    StepVec steps;
    Vec(Kernel) kernels;
    int stage_count, busiest_stage;
    Stage *stages;
    int64_t pipeline_ns; /* the whole of a pipelined step */
    Text notes;
    const Buckets *buckets; /* of which this is one's plan, or NULL */
};

static inline const Node *plan_node(const Plan *plan, int node) { return graph_node(plan->graph, node); }
static inline Buffer *plan_buffer(const Plan *plan, int buffer) { return &plan->buffers.items[buffer]; }
/* For a buffer that is written. */
static inline bool replaces_input(const Plan *plan, int buffer) {
    return plan_buffer(plan, buffer)->space == SPACE_ARGUMENT &&
           plan_buffer(plan, buffer)->argument < plan->graph->inputs.count;
}
/* Hopper's kernels take nearly all of its shared memory. */
static inline bool uses_hopper(const Plan *plan) {
    return plan->target->arch == 90 && plan->target->shared_bytes_per_block >= HOPPER_SHARED_BYTES &&
           !plan->options.no_hopper && !plan->options.unoptimised;
}
/* The buffer of which a sum over peers reads each member's copy. */
static inline int summed_buffer(const Plan *plan, int sum) {
    return plan->values[plan->values[plan_node(plan, sum)->args[0]].held_by].buffer;
}
static inline bool is_recomputed(const Node *node) { return node->recompute && node->instance; }
static inline OpClass node_class(const Node *node) { return op_table[node->op].class; }

/* Fresh values for plan->graph, with their users counted. */
void plan_count_users(Plan *plan);
int plan_add_buffer(Plan *plan, Buffer buffer);
/* Gives a node a workspace buffer of its own, in the layout that its value has. */
void plan_give_buffer(Plan *plan, int node);
Step *plan_add_step(Plan *plan, StepKind kind, int node);
int view_root(const Graph *graph, int node);
bool is_fixed(const Plan *plan, int node); /* no run writes it */
/* The value that an update finds in its buffer, if a step has written that; else NO_NODE. */
int update_base(const Plan *plan, int node);
bool is_library_op(const Node *node);
/* It runs tcc_matmul.cuh's kernel, which the runtime launches from the matmuls' own rows. */
static inline bool has_portable_matmul(const Step *step) {
    return step->matmuls.count && step->strategy == STRATEGY_KERNEL && !step->hoppers.count;
}
bool step_communicates(const Step *step);
/* The buffers that a step touches on this stage, each perhaps more than once. */
IntVec step_buffers(Arena *arena, const Plan *plan, const Step *step, int stage);
bool step_sends_from(const Plan *plan, const Step *step, int stage);    /* it is the sending end of a send */
int step_repeats(const Plan *plan, const Step *step);                   /* in one run */
int64_t placement_stride(const Plan *plan, const Placement *placement); /* bytes between its copies */
const char *strategy_name(Strategy strategy);

/* The passes. Those that return false have reported an error. */
Graph *even_slots(PassContext *context, const Graph *graph);
const Graph *regather(Plan *plan, const Graph *graph);
bool legalize(Plan *plan);
bool overlap(Plan *plan);
bool choose_layouts(Plan *plan);
bool settle_overlap(Plan *plan);
bool choose_statements(Plan *plan);
bool choose_thin_prologues(Plan *plan);
bool make_nests(Plan *plan);
bool choose_thin_epilogues(Plan *plan);
bool fuse(Plan *plan);
bool split(Plan *plan);
bool choose_epilogues(Plan *plan);
bool choose_exchanges(Plan *plan);
bool add_riders(Plan *plan);
bool order_aliases(Plan *plan);
bool stop_at_used_rows(Plan *plan);
bool schedule(Plan *plan);
bool schedule_pipeline(Plan *plan); /* the last part of schedule, for a pipelined graph */
bool emit_kernels(Plan *plan);
bool allocate(Plan *plan);
void keep_across_turns(Plan *plan, int stage); /* the part of allocate that knows of microbatches */
bool estimate(Plan *plan);
void hide_verdict(Plan *plan); /* after all of them */

/* What holds of a plan, from the pass that settles it onwards. */
typedef enum {
    HAS_GRAPH,
    HAS_VALUES,
    HAS_LAYOUTS,
    HAS_STRATEGIES,
    HAS_NESTS,
    HAS_BODIES,
    HAS_ORDER,
    HAS_LAUNCHES,
    HAS_OFFSETS
} Progress;
/* Reports the first breach as an internal error of `pass`. */
bool verify_plan(const Plan *plan, Progress progress, const char *pass);

#endif
