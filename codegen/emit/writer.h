/* Writes the text of one kernel. Names stay placeholders until the text is known to be new, so that layers which
 * differ only in their names share a kernel. */
#ifndef TCC_CODEGEN_WRITER_H
#define TCC_CODEGEN_WRITER_H

#include "codegen/fuse/body.h"

typedef struct {
    int buffer;
    const char *type, *name;
    bool written;
} Parameter;

typedef struct {
    Plan *plan;
    Arena *arena;
    Text text;
    int depth;
    Vec(const char *) hints; /* for each placeholder */
    Vec(Parameter) parameters;
    bool takes_place, reads_peers;
    bool awaits; /* it may be a dependent launch, so it fetches only what no run writes */

    /* The nest being written. */
    const Tiling *tiling;
    const Body *body;
    const char *index_type;
    const char **names;  /* for each expression, once it has a variable */
    const char **totals; /* for each reduction */
    bool *known;         /* for each expression: it is in scope */
    const char *live;    /* the condition under which the row exists, or NULL */
    const char *counts;  /* the condition under which an element is added to the totals, or NULL */
    bool idles;          /* where `counts` does not hold, the thread may not touch memory either */
    bool by_lane;        /* what varies between lanes is loaded as vectors, into arrays */
    bool *in_array;      /* for each expression: it is such an array */
} Writer;

void line(Writer *w, const char *format, ...) __attribute__((format(printf, 2, 3)));
void open_block(Writer *w, const char *format, ...) __attribute__((format(printf, 2, 3)));
void close_block(Writer *w);
const char *phrase(Writer *w, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* A placeholder for a new variable. */
const char *short_name(Arena *arena, const char *name);
int name_number(const char *name); /* its place among the hints */
const char *new_name(Writer *w, const char *hint);
const char *buffer_parameter(Writer *w, int buffer, const char *type, bool written);
const char *node_parameter(Writer *w, int node, bool written);
/* The text with a distinct identifier for each placeholder. */
const char *resolve_names(Writer *w, const char *text);

const char *storage_type(Dtype dtype);
const char *compute_type(Dtype dtype);
const char *scalar_literal(Arena *arena, Dtype dtype, Scalar value);

/* expr.c. `column` is what stands for the column variable. */
void begin_nest(Writer *w, const Nest *nest);
void begin_body(Writer *w, const Body *body, int64_t largest_count); /* which the index type must hold too */
const char *index_text(Writer *w, const Index *index, const char *column);
const char *multiple_of(Writer *w, const char *count, int64_t factor); /* of a 32-bit count, in the index type */
const char *expr_text(Writer *w, int expr);
bool may_change(const Writer *w, const Expr *load); /* while the kernel runs */
/* A pack of `width` elements, or with 0 one computed value. */
const char *load_call(Writer *w, const Expr *load, int width, const char *column);
const char *accumulator_type(Writer *w, int node);
const char *addend_text(Writer *w, const char *accumulator, int value, int mask, int position);
typedef enum { LEVEL_KERNEL, LEVEL_ROW, LEVEL_VECTOR, LEVEL_LANE } Level;
Level level_of(const Writer *w, int expr);
bool *no_exprs(Writer *w);
/* Defines those of the marked expressions, and of what they need, that are at `level` or above and not yet known. */
void define_needed(Writer *w, const bool *marked, Level level);
bool *save_scope(Writer *w);
void restore_scope(Writer *w, bool *saved);
/* The condition for an access under `guard`, which may be NO_EXPR. NULL if there is none. */
const char *guard_text(Writer *w, int guard);
void put_element(Writer *w, const Store *store, const char *column);
const char *repack_text(Writer *w, const Store *store, const char *array);

/* Where a nest's scratch lies, in words, among that of the launch. */
typedef struct {
    int partials_buffer, counters_buffer;
    int64_t partials_at, counters_at;
} Scratch;

/* The variables of one nest that outlive a pass. */
typedef struct {
    const Scratch *scratch;
    const char **holders; /* for each expression: its tile, or its held row */
    const char **tiles;   /* for each store */
    int first_result;     /* in a matmul's epilogue, where stores go to `results` from this one on; else -1 */
    const char **pairs;   /* for each reduction: what takes its elements in pairs, in this pass. May be NULL */
} Loops;

/* vector.c */
/* A held value that this pass computes, and leaves for the later ones. */
bool is_left_by(const Writer *w, int expr, int pass);
const char *vector_from_memory(Writer *w, const Expr *load);
void emit_addends(Writer *w, const Loops *loops, Span domain, int pass);
/* One vector of a thread, for the marked expressions. */
void emit_vector(Writer *w, const Loops *loops, const bool *roots, int pass);

/* pass.c. `while_loading` is a statement, or NULL. */
void emit_pass(Writer *w, Loops *loops, int pass, const char *while_loading);
void declare_held_rows(Writer *w, Loops *loops);

/* row.c */
void declare_accumulators(Writer *w, Span span);
void emit_passes(Writer *w, Loops *loops);
/* Combines totals across a row's threads, with shared memory that `words_before` words of other totals do not use. */
void emit_meeting(Writer *w, const char *totals, int words_before);

/* nest.c and finish.c. `block` is the block's number within the nest. */
void emit_nest(Writer *w, const Nest *nest, const Scratch *scratch, const char *block);
void emit_part(Writer *w, const Scratch *scratch, Span span, const char *element, const char *part);
void emit_totals_across_rows(Writer *w, const Scratch *scratch, const char *block);
void emit_stores(Writer *w, Span span, bool after_totals, const char *condition);
int64_t second_stage_blocks(const Tiling *tiling);
void emit_second_stage(Writer *w, const Scratch *scratch, bool own_launch);

/* kernels.c */
typedef struct {
    int kernel;
    const char *text;
    int uses;
} Wording;

typedef struct Emitter {
    Plan *plan;
    Map by_text, names;
    int counters;        /* one buffer serves all kernels: they run in turn, and each leaves it zero */
    bool is_beside_thin; /* the step follows a thin matmul, or comes before one */
    Map wording_numbers;
    Vec(Wording) wordings;
} Emitter;

/* The runtime's tcc_map. */
typedef struct {
    int buffer; /* NO_BUFFER for a scatter's destination on each member */
    Dtype dtype;
    int box_rows;
    int64_t offset, sizes[4], strides[3]; /* in elements */
    int padded_dim;
    Extent extent;
} TensorMap;

typedef struct {
    const char *name; /* to be made unique */
    IntVec nodes;     /* for its comment, between the two texts */
    const char *before_nodes, *after_nodes;
    /* With a solver, what was written is not a body but a struct, for that function of `header` to take. */
    const char *solver, *header;
    int blocks_on_an_sm; /* for which nvcc must leave registers, or 0 */
    const char *bounds;  /* a macro in place of __launch_bounds__, or NULL */
    /* With slots it is a Hopper kernel, whose solver also takes a tcc_hopper_launch of so many. */
    Vec(TensorMap) maps;
    int map_slots;
} KernelForm;

Writer new_writer(Plan *plan);
int counters_buffer(Emitter *e, int64_t bytes);
/* Makes a kernel of what was written, unless there is one like it, and gives the launch its buffers. */
Launch finish_kernel(Emitter *e, Writer *w, Launch launch, const KernelForm *form);

/* launch.c: the kernels of a step of nests. */
void emit_nest_step(Emitter *e, Step *step);
const char *describe_ops(Arena *arena, const Plan *plan, const Nest *nest); /* for a name */
const char *short_op_name(Op op);

#endif
