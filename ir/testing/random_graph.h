/* Random graphs over all ops, with random meshes, shardings, layouts and awkward sizes. The number alone settles one.
 */
#ifndef TCC_IR_TESTING_RANDOM_GRAPH_H
#define TCC_IR_TESTING_RANDOM_GRAPH_H

#include "ir/graph.h"

enum { MAX_SKETCH_VALUES = 96 };

/* All but the first are large enough to take the kernels of real workloads. */
typedef enum {
    SMALL_GRAPHS,
    LARGE_GRAPHS,
    LONG_ROWS,     /* a few, on one device, that registers cannot hold */
    HALF_PRODUCTS, /* sharded matmuls, of sizes that tensor cores take */
} Family;

/* An input or a node, named v and its index. Its options are keys that shrinking may drop. */
typedef struct {
    const char *text, *options, *output_options;
    Dtype dtype;
    Shape shape;
    bool is_input, is_output, is_dropped, is_aliased;
} SketchValue;

typedef struct {
    Arena *arena;
    uint64_t random;
    bool exact; /* small integers, and only ops that keep them exact */
    Family family;
    bool manual, backward;
    int microbatches, stage;
    Mesh mesh; /* without the pipeline's axis */
    const char *header;
    int count;
    SketchValue values[MAX_SKETCH_VALUES];
} Sketch;

Sketch *draw_sketch(Arena *arena, uint64_t number, Family family);
/* As YAML. Values that nothing reads are outputs too. */
const char *sketch_text(Arena *arena, const Sketch *sketch);

/* Of a graph without a fault. A pipeline may be refused, and an output may be such that any value would pass. */
typedef enum { PROVEN, REFUSED, UNPROVEN, VERDICT_COUNT } Verdict;

/* Returns NULL, or what is wrong with a graph. `verdict` starts as PROVEN. */
typedef const char *Judge(Arena *arena, const Sketch *sketch, uint64_t number, Verdict *verdict);
/* The passes, held against the evaluator. */
Judge judge_passes;
/* Judges `count` graphs, from number `first` on, and prints the verdicts' counts. False after printing each fault, with
 * the smallest graph found that still has one, or if too few graphs were proven. `family_of` is NULL for small ones. */
bool check_random_graphs(uint64_t first, uint64_t count, Family (*family_of)(uint64_t number), Judge *judge);

/* For the generator's own files. */
int sketch_below(Sketch *sketch, int limit);
int64_t sketch_size(Sketch *sketch);
int sketch_input(Sketch *sketch, Dtype dtype, Shape shape, const char *hints); /* hints may be NULL */
/* The op, operands and attributes of a node that reads x. It may add inputs, and need not be well typed. */
const char *draw_op(Sketch *sketch, int x);

#endif
