/* Dims whose size is given at run time. No pass knows of them: each bucket is a graph of fixed sizes that masks its
 * padding.
 *
 * How a size or a number depends on them is found by reading the graph at a few *probes*: each corner of a box one unit
 * wide, and a last point that tests the fit. It may be any sum of their products, such as B * (T - 1). */
#ifndef TCC_IR_SIZING_H
#define TCC_IR_SIZING_H

#include "ir/passes.h"

enum { MAX_RUN_TIME_SIZES = 4, MAX_TERMS = 1 << MAX_RUN_TIME_SIZES, MAX_PROBES = MAX_TERMS + 1, MAX_BUCKETS = 64 };

#define SIZES_INPUT "(sizes)" /* the last input of a bucket's graph: i32, with one for each */

typedef struct {
    const char *name;
    int64_t least; /* below which the graph is another, or none */
    Vec(int64_t) buckets;
    Pos pos;
} RunTimeSize;

typedef struct Sizing {
    int count;
    RunTimeSize sizes[MAX_RUN_TIME_SIZES];
    int64_t
        corner[MAX_RUN_TIME_SIZES]; /* probe i is one less in each size whose bit it has; the last, two less in all */
    const Graph *probes[MAX_PROBES];
    struct GraphSource *source; /* for read_at_sizes */
} Sizing;

static inline int probe_count(const Sizing *sizing) { return (1 << sizing->count) + 1; }
static inline int64_t largest_size(const RunTimeSize *size) { return size->buckets.items[size->buckets.count - 1]; }
void probe_sizes(const Sizing *sizing, int probe, int64_t *sizes);
const char *sizes_text(Arena *arena, const Sizing *sizing, const int64_t *sizes); /* "B = 2, T = 512" */

/* A quantity at each probe. */
typedef struct {
    double at[MAX_PROBES];
} Length;

/* Term i multiplies the sizes whose bits it has. */
typedef struct {
    double terms[MAX_TERMS];
} Formula;

Length dim_length(const Sizing *sizing, const Graph *const *probes, int node, int dim);
bool length_varies(const Sizing *sizing, const Length *length);
bool length_equal(const Sizing *sizing, const Length *a, const Length *b);
bool fit_formula(const Sizing *sizing, const Length *length, Formula *formula); /* false if none gives it */
double formula_at(const Sizing *sizing, const Formula *formula, const int64_t *sizes);

/* The length of some dims of the inputs and outputs. Ranks hold `parts` blocks of it, each padded at its own end. */
typedef struct {
    Length length;
    int parts;
} PortLength;

typedef Vec(PortLength) PortLengths;

typedef struct {
    int64_t least[MAX_RUN_TIME_SIZES], most[MAX_RUN_TIME_SIZES];
} Bucket;

int64_t padded_length(const Sizing *sizing, const Bucket *bucket, const Length *length, int parts);
/* `probes` are decomposed. NULL after an error. */
Graph *bucket_graph(PassContext *context, const Sizing *sizing, const Graph *const *probes, const PortLengths *ports,
                    const Bucket *bucket);

#endif
