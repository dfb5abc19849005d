/* Index expressions: sums of multiples of variables, floored quotients and remainders. They are interned, so equal
 * expressions are one pointer, and each knows its range, which is what lets quotients and remainders simplify. */
#ifndef TCC_CODEGEN_INDEX_H
#define TCC_CODEGEN_INDEX_H

#include "lib/map.h"

enum { MAX_LOOPS = 16 };
/* Variables below MAX_LOOPS are a nest's loops. The last only marks what follows from a segment's total. */
enum { VAR_ROW = MAX_LOOPS, VAR_COLUMN, VAR_RANK, VAR_MICROBATCH, VAR_SEGMENT };

typedef enum { ATOM_VARIABLE, ATOM_VALUE, ATOM_QUOTIENT, ATOM_REMAINDER } AtomKind;

typedef struct Index Index;

typedef struct {
    AtomKind kind;
    int id;
    int which;       /* the variable, or the value of the kernel's body */
    const Index *of; /* quotients and remainders: never negative */
    int64_t by;
    int64_t high; /* the least is 0 */
    uint32_t variables;
} Atom;

typedef struct {
    const Atom *atom;
    int64_t factor;
} Term;

struct Index {
    int id, count;
    int64_t constant, low, high;
    uint32_t variables; /* a bit for each that it depends on, through values too */
    const Term *terms;
};

/* Start one with index_pool. */
typedef struct {
    Arena *arena;
    Map atom_ids, index_ids;
    Vec(const Atom *) atoms;
    Vec(const Index *) indices;
    int64_t largest; /* magnitude that any index reaches */
    /* The first cut of a loop that would have removed a quotient or a remainder; `cut_inner` is 0 if there is none. */
    int cut_loop;
    int64_t cut_inner;
} IndexPool;

/* The indices live in `arena`. No more can be made once `scratch` is gone. */
IndexPool index_pool(Arena *arena, Arena *scratch);
const Index *index_constant(IndexPool *pool, int64_t constant);
const Index *index_variable(IndexPool *pool, int variable, int64_t size);
const Index *index_value(IndexPool *pool, int value, int64_t size, uint32_t variables);
const Index *index_add(IndexPool *pool, const Index *a, const Index *b, int64_t factor); /* a + b * factor */
const Index *index_affine(IndexPool *pool, const Index *a, int64_t factor, int64_t constant);
const Index *index_divide(IndexPool *pool, const Index *a, int64_t by);
const Index *index_modulo(IndexPool *pool, const Index *a, int64_t by);
/* Puts (x / c) * c + x % c together again. */
const Index *index_rejoin(IndexPool *pool, const Index *a);

/* Loops, outermost first, that together count one variable. */
typedef struct {
    int variable, count;
    int loops[MAX_LOOPS];
    int64_t sizes[MAX_LOOPS], size;
} LoopGroup;

/* The same index in terms of the groups' variables instead of their loops. */
const Index *index_regroup(IndexPool *pool, const Index *a, const LoopGroup *groups, int group_count);

/* How an index moves while `variable` runs through `width` values from a multiple of `width`. */
typedef enum { LANES_UNIFORM, LANES_CONSECUTIVE /* and aligned */, LANES_SCATTERED } Lanes;
/* `varies` says for each value of the body whether it differs between the lanes. */
Lanes index_lanes(const Index *a, int variable, int width, const bool *varies);

#endif
