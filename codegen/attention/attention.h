/* The attend ops as kernels: a portable one, and before it Hopper's where that applies. */
#ifndef TCC_CODEGEN_ATTENTION_H
#define TCC_CODEGEN_ATTENTION_H

#include "codegen/fuse/body.h"
#include "codegen/kinds.h"
#include "ir/attention.h"

/* The operands that lie in memory come first; the kernel works out positions and masks itself. */
typedef enum {
    AT_Q,
    AT_K,
    AT_V,
    AT_DOUT,
    AT_LSE,
    AT_DELTA,
    AT_FIRST_RESULT,
    AT_SECOND_RESULT,
    AT_TENSORS
} AttendTensor;
static inline int attention_tensors(const Node *node) { return attend_operands(node).tensors; }

/* Where a tensor lies. One that is a `take` by a table of pages is read in those pages. */
typedef struct {
    int node, holder; /* NO_NODE if the op has no such tensor */
    Layout layout;    /* as if each page were the first */
    int table;        /* or NO_NODE */
    Layout entries;   /* each element's entry of the table */
    int64_t pages, page_stride;
} Rows;

typedef struct {
    bool decodes; /* with tcc_decode_attention.cuh, and not tcc_attention.cuh */
    int warps, tile_rows, stages;
    int parts; /* the blocks that split the keys, or that take dk and dv apart */
    int shared_bytes;
    int64_t blocks;
} AttentionTiling;

struct Attention {
    const Node *node;
    int64_t batch, heads, groups, queries, keys, qk_size, v_size;
    Dtype dtype;
    Rows tensors[AT_TENSORS];
    bool aligned; /* every row of a head's values, to 16 bytes */
    AttentionTiling portable, hopper;
    const char *no_hopper; /* why not, or NULL */
};

/* The queries of all heads of a group. */
static inline int64_t group_queries(const Attention *a) { return a->heads / a->groups * a->queries; }
/* How many of a row's four threads share one set of bins. They must take turns, so they do only to save much memory. */
static inline int bin_sharers(const Attention *a) { return a->node->shape.dims[3] > 64 ? 4 : 1; }
static inline bool has_hopper_form(const Attention *a) { return a->hopper.blocks; }

/* tiling.c */
Attention attention_of(const Graph *graph, const Node *node);  /* its sizes alone */
bool attention_fits(const Target *target, const Graph *graph); /* a portable kernel, for each attend op */
void tile_portable(const Plan *plan, Attention *a);
const char *hopper_obstacle_in_sizes(const Target *target, const Attention *a);
void tile_hopper(const Plan *plan, Attention *a);

/* rows.c */
bool has_whole_rows(const Layout *layout, const Shape *shape);
/* False unless the use is a `take`, seen through views, of a value that lies in memory with whole rows. */
bool find_pages(const Plan *plan, int use, Rows *rows);
bool rows_are_aligned(const Plan *plan, const Rows *rows);
/* Rows are `pitch` apart within each run of so many. A sequence that is one run counts as a multiple of any tile. */
int64_t run_of_rows(const Plan *plan, const Rows *rows, int64_t *pitch);

/* A tensor as the copy engine sees it. Its dims are a head's values, the rows of a run, all other strides as multiples
 * of one, and the pages. */
typedef struct {
    int box_rows;
    int64_t sizes[4], strides[3];
    Layout outer; /* each row's place along the third */
} Boxes;
bool find_boxes(const Plan *plan, const Rows *rows, Boxes *boxes);

/* bodies.c. Loops are the dims of the scores, but for a row loop 2 is its own. Each
 * store stands for a result: an expression in `value` or an index in `offset`. */
enum {
    GIVES_QUERY_POSITION,
    GIVES_KEY_POSITION,
    GIVES_MASK,
    GIVES_BIAS,
    GIVES_WEIGHT,
    GIVES_BIN,
    GIVES_SINK,
    SCORE_RESULTS
};
Body *build_score_body(Arena *arena, const Plan *plan, const Attention *a);
/* The offset of a row, guarded by whether its page exists. With boxes, its place along their last three dims. */
Body *build_row_body(Arena *arena, const Plan *plan, const Rows *rows, const Boxes *boxes);
bool rises_by_one(const Body *body, int expr, int loop);

bool place_attention(Plan *plan, int node);
/* Adds what the bodies load to the step's reads. */
void add_attention_reads(Plan *plan, Step *step);
void emit_attention(struct Emitter *emitter, Step *step);

#endif
