/* Thin matmuls: products of a few tokens with weights, as launches of tcc_thin_matmul.cuh.
 *
 * Such a product takes as long as reading its weights, so all that is around it goes into its launch. The weights are
 * computed from the graph's inputs in registers (weights.c), x with its norm by each block (activations.c), and the
 * statements that read the results by the block that has them (epilogue.c). */
#ifndef TCC_CODEGEN_THIN_H
#define TCC_CODEGEN_THIN_H

#include "codegen/emit/writer.h"
#include "codegen/fuse/body_builder.h"
#include "codegen/kinds.h"

enum { MAX_TOKENS = 16, PIECE = 8, MAX_CHUNK = 64 };

/* A contraction as [tokens, depth] x [depth, columns]. */
typedef struct {
    int node;
    int weight; /* which operand that is */
    int64_t tokens, depth, columns;
} ThinProduct;

/* The weights that a lane takes from a row at once: `folds` runs of k, `fold_distance` apart. */
typedef struct {
    int run, folds;
    int64_t fold_distance;
} Chunk;

static inline int chunk_size(Chunk chunk) { return chunk.run * chunk.folds; }

/* One load of a lane's, from which several of a chunk's loads take their elements. */
typedef struct {
    int stream, guard, width;
    const Index *offset; /* from the stream's first element */
    bool of_row;         /* the same for all chunks */
} Vector;

typedef struct {
    int node;
    int64_t offset;
} Stream;

/* A chunk's weights, with the row as the body's row and the chunk's number as its column. */
typedef struct {
    Chunk chunk;
    Body *body;
    int elements[MAX_CHUNK];
    Vec(Stream) streams;
    Vec(Vector) vectors;
    IntVec tables;            /* the tensors in which values are looked up */
    int *vector_of, *lane_of; /* for each expression; -1 unless it is such a load */
    int chunk_words, row_words;
} Weights;

/* Some columns of a product. */
typedef struct {
    int product; /* in the launch's list */
    int64_t first, count;
} Range;

/* What some blocks of a launch compute. Without a run, the sides of a unit are the same column of two ranges, or there
 * is only one range. With a run, they are `run` apart in one range. */
typedef struct {
    Range ranges[2];
    int range_count;
    int64_t run;
} Part;

/* A statement that runs on the sums. Each of its elements stands for one token and one column of a part's first range.
 */
typedef struct {
    int node;
    Part part;
    int loop_count;
    struct {
        int64_t size, stride; /* among the tokens, or the range's columns */
        int64_t domain_stride;
        bool of_tokens;
    } loops[MAX_LOOPS];
    bool is_stored;
} Epilogue;

struct ThinMatmul {
    Vec(ThinProduct) products; /* they have one x, and weights that differ only in where they lie */
    const char *weight_code;   /* which shows that */
    Chunk chunk;
    int stream_count, chunk_words, row_words, table_count;
    bool is_widened, in_pairs;
    IntVec prologue; /* the statements that each block computes again for x */
    Vec(Epilogue) epilogues;
    uint32_t stored; /* a bit for each product that goes to memory */
    Vec(Part) parts;
    int64_t bytes_read, bytes_written;
};

/* product.c */
/* Whether fp8 operands should be widened for a thin matmul, and not padded for cuBLASLt. */
bool suits_thin_matmul(const Plan *plan, const Graph *graph, const Node *contraction);
bool place_thin_matmul(Plan *plan, int contraction); /* false if it is left to the library */
static inline int x_of(const Plan *plan, const ThinProduct *p) { return plan_node(plan, p->node)->args[!p->weight]; }
static inline int weight_of(const Plan *plan, const ThinProduct *p) {
    return plan_node(plan, p->node)->args[p->weight];
}
/* The point of x or of the weights that has this token or column, and this k. */
Point operand_point(BodyBuilder *b, const ThinProduct *p, int operand, const Index *free, const Index *k);
Point result_point(BodyBuilder *b, const ThinProduct *p, const Index *token, const Index *column);
const Index *place_in_result(BodyBuilder *b, const ThinProduct *p, const Point *at, bool token);

/* weights.c. False if they cannot be streamed. */
bool choose_chunk(Arena *arena, const Plan *plan, const ThinProduct *p, Weights *weights);
bool build_weights(Arena *arena, const Plan *plan, const ThinProduct *p, Chunk chunk, Weights *weights);
/* unpack.c: the types and functions that fetch and widen a chunk. Returns the kernel's pair_distance, or 0 if it widens
 * one weight at a time. */
int emit_weights(Writer *w, const Weights *weights, Dtype dtype);

/* activations.c. The body's only store stands for x. */
Body *build_x(Arena *arena, const Plan *plan, const ThinMatmul *thin, int *width);
bool have_one_x(const Plan *plan, const ThinProduct *a, const ThinProduct *b);
void choose_prologue(Plan *plan, ThinMatmul *thin);

/* epilogue.c */
/* Adds the statement of a kernel step to the epilogues. False, with nothing changed, if a block cannot compute it. */
bool add_epilogue(Plan *plan, Step *step, const Step *kernel);
void settle_parts(Plan *plan, ThinMatmul *thin); /* once it is known what is stored */
static inline bool is_paired(const Part *part) { return part->run || part->range_count > 1; }
static inline int64_t part_units(const Part *part) { return part->ranges[0].count / (part->run ? 2 : 1); }
/* With the token as its row. Its column is the unit, or the column in the range if the part is not paired. */
Body *build_epilogue(Arena *arena, const Plan *plan, const ThinMatmul *thin, const Part *part);

/* geometry.c */
typedef struct {
    int tiles, warps, steps;
    int token_threads, shared_bytes, blocks_on_an_sm;
    int64_t blocks;
} ThinGeometry;

ThinGeometry thin_geometry(const Plan *plan, const ThinMatmul *thin, bool copies_x, int kept_bytes);
int64_t part_blocks(const Part *part, int tiles);

/* emit.c */
void emit_thin_matmul(Emitter *e, Step *step);
/* step.c: one for each of the user's names that the launch computes. */
IntVec thin_nodes(Arena *arena, const Plan *plan, const ThinMatmul *thin);
/* traffic.c. Lists what the launch reads and writes, in the step, and adds up the bytes. */
void list_thin_accesses(Plan *plan, Step *step);

#endif
