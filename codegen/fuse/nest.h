/* A nest is some loops and the values that are computed in them. Fusion joins nests; a tiling maps one to threads. */
#ifndef TCC_CODEGEN_NEST_H
#define TCC_CODEGEN_NEST_H

#include "codegen/fuse/index.h"
#include "codegen/plan.h"

typedef enum {
    WALK_DOMAIN, /* a statement: its row-major position among the elements that it computes or reduces */
    WALK_WRITE,  /* where a statement's result goes, if it is stored */
    WALK_READ,
} WalkKind;

/* How the loops move through a tensor. */
typedef struct {
    WalkKind kind;
    int node;
    int statement;  /* the node of the statement that makes this access */
    bool exact;     /* unconditional, and wholly described by offset and strides */
    bool counts;    /* the first read of this node by this statement */
    bool in_memory; /* it goes to memory, and not only between statements; of equal reads, the first alone */
    bool leads;     /* in memory, and the first of its kind for this node */
    uint32_t loops; /* those that it depends on */
    int64_t offset, strides[MAX_LOOPS];
} Walk;

/* A tiling sees the loops as rows and columns, with neighbouring threads on neighbouring columns. Each statement spans
 * both, one or neither. A row may also be cut into equal segments. A statement may then have a value for each segment,
 * or for each stripe, which is one place in all the segments of a row. */
typedef enum { SPAN_ROW, SPAN_COLUMN, SPAN_SCALAR, SPAN_FULL, SPAN_SEGMENT, SPAN_STRIPE } Span;
enum { REDUCED_SPANS = SPAN_FULL /* those whose totals may span blocks */, SPANS = SPAN_STRIPE + 1 };

/* Its values are computed during the passes over a row. */
static inline bool is_along_rows(Span span) { return span >= SPAN_FULL; }

typedef enum {
    FINISH_NONE,     /* nothing is reduced to this span */
    FINISH_DIRECT,   /* one block sees all of a result */
    FINISH_PARTIALS, /* each block stores its part, and they are combined in a fixed order */
    FINISH_ATOMICS,  /* maxima and minima, as integer keys */
} Finish;

typedef struct {
    LoopGroup rows, columns;
    uint32_t segment_loops; /* the innermost of the columns, or 0 */
    int64_t segment;        /* its length, or 1 */
    int tile_loop;          /* the loop along which transposed accesses run, or -1 */
    bool tile_in_row;       /* that loop counts segments, which are then the lines of a tile. Otherwise rows are */
    bool whole_rows;        /* a block takes all columns of its rows */
    bool in_order; /* an update whose rows may collide: each block takes, in order, the rows whose target it owns */

    int width;                         /* columns that a thread takes at once */
    int row_threads;                   /* threads on one row */
    int cluster;                       /* the blocks that they are in, if more than one; else 0 */
    int rows_at_once;                  /* in one block */
    int tile_rows;                     /* a multiple of rows_at_once */
    int64_t steps;                     /* vectors that a thread takes from one row */
    int64_t row_groups, column_groups; /* the grid */

    /* Where a row waits between passes over it. The steps that are in neither place are read again. */
    int register_steps, shared_steps;
    bool two_passes;     /* asks build_body for them, for a row's variance or sum of exponentials */
    int blocks_on_an_sm; /* for which nvcc must leave registers, or 0 */
    bool prefetches;     /* the next row, since too few blocks fit on an SM to hide each other's waits */

    Finish finish[SPANS];
    int words[SPANS]; /* 32-bit words in the accumulators of each span */
    bool second_launch;
    int64_t partial_bytes, key_bytes;
    /* Shared memory has scratch, then the totals of warps on a row, then transposed tiles, then waiting rows. */
    int totals_at, tiles_at, cache_at, shared_bytes;
    int64_t traffic; /* bytes, if each tensor is touched once */
} Tiling;

/* A nest on a grouped product's tiles, which stops after the slots that are in use: grouped/used_rows.c. */
typedef struct {
    int route;       /* or 0 if it does not stop */
    bool by_columns; /* those run through the slots, and not its rows */
    int64_t end_at;  /* where the route's table has the count of slots in use */
    int64_t slots, expected_slots;
} UsedRows;

struct Nest {
    int loop_count;
    int64_t sizes[MAX_LOOPS];
    Vec(Walk) walks; /* statements stand in an order in which each follows those that it reads */
    int operations;
    Tiling tiling;
    struct Body *body; /* once it is split */
    UsedRows used;
};

/* Of a count for the whole nest, under even routing. */
static inline int64_t expected_part(const Nest *nest, int64_t count) {
    int64_t slots = nest->used.slots, expected = nest->used.expected_slots;
    return slots ? count / slots * expected + count % slots * expected / slots : count;
}

static inline uint32_t all_loops(const Nest *nest) { return (1u << nest->loop_count) - 1; }
static inline int blocks_on_a_row(const Tiling *t) { return t->cluster ? t->cluster : 1; }
static inline int tiling_threads(const Tiling *t) { return t->row_threads * t->rows_at_once / blocks_on_a_row(t); }
static inline int64_t tiling_blocks(const Tiling *t) { return t->row_groups * t->column_groups * blocks_on_a_row(t); }
static inline int64_t tile_columns(const Tiling *t) { return t->steps * t->row_threads * t->width; }
static inline bool takes_several_tiles(const Tiling *t) { return t->row_groups * t->tile_rows < t->rows.size; }
static inline int segment_threads(const Tiling *t) { return (int)(t->segment / t->width); }

/* A reduction whose second result depends on its first. */
static inline bool has_centre(const Node *node) { return node->op == OP_WELFORD || node->op == OP_MAX_SUM_EXP; }
bool is_whole_reduction(const Plan *plan, int node);
/* The node that stands for a statement's second result, or NO_NODE. */
int second_result(const Plan *plan, int node);

Nest *nest_for(Plan *plan, int node);
/* The loop keeps its inner part; a new last loop is the outer. */
bool nest_cut(Nest *nest, int loop, int64_t inner);
/* Both nests in one, with the two walks in step. NULL if they cannot be. */
Nest *nest_join(Arena *arena, const Nest *a, int a_walk, const Nest *b, int b_walk);
const Walk *nest_find(const Nest *nest, WalkKind kind, int node);
bool walks_agree(const Nest *nest, const Walk *a, const Walk *b);
int64_t walk_bytes(const Plan *plan, const Nest *nest, const Walk *walk);
/* Sets `in_memory` and `leads`, once the readers of every node are counted. */
void find_memory_walks(Plan *plan, Nest *nest);
/* Counts what a launch of it needs pointers for, scratch aside. */
int nest_buffers(const Nest *nest);
/* False if a thread might overwrite an aliased input that another has yet to read: buffer `only`, or with 0 any. */
bool nest_overwrites_safely(const Plan *plan, const Nest *nest, int only);

/* NULL if nothing but their loops could keep two kernels out of one launch. */
const char *why_not_together(const Plan *plan, const Step *a, const Step *b);

/* What a tiling has to provide for. */
typedef struct {
    int width;                      /* 0: the widest that the dtypes allow */
    int threads;                    /* 0: as suits the nest */
    int cached_loads, cached_bytes; /* for each element: loads that more than one pass over a row needs */
} TilingRequest;

/* Returns NULL on success, or else why the statements cannot share a kernel. A single statement always can. */
const char *tile_nest(const Plan *plan, const Nest *nest, TilingRequest request, Tiling *tiling);
/* In bytes, so that a target without latency still ranks small kernels. */
int64_t tiling_cost(const Target *target, const Tiling *tiling);
/* Returns false, and leaves the nest alone, if it has no tiling with this many threads; 0 is any. */
bool split_nest(Plan *plan, Nest *nest, int threads);
Span span_of(const Tiling *tiling, uint32_t loops);
bool walk_is_transposed(const Nest *nest, const Tiling *tiling, const Walk *walk);
int accumulator_words(const Plan *plan, int node);
int64_t span_elements(const Tiling *tiling, Span span);
int64_t span_parts(const Tiling *tiling, Span span); /* blocks, or clusters, that share one result */
int64_t tile_lines(const Tiling *tiling);
int64_t line_length(const Tiling *tiling);
int tile_pitch(const Tiling *tiling); /* from one line of a transposed tile to the next, in elements */
int tile_bytes(const Tiling *tiling, int element_bytes);

#endif
