/* Random index expressions, held against plain arithmetic at every point of their loops. */
#include "codegen/fuse/index.h"
#include "lib/random.h"
#include "lib/test.h"

enum { LOOPS = 3, EXPRESSIONS = 1500 };

typedef struct {
    IndexPool pool;
    uint64_t random;
    int64_t sizes[LOOPS], points;
} Space;

/* An index, and what it should be at each point. */
typedef struct {
    const Index *index;
    int64_t *values;
} Sample;

static int64_t below(Space *s, int64_t limit) { return (int64_t)random_below(&s->random, limit); }
static int64_t floored(int64_t a, int64_t by) { return (a - (a % by + by) % by) / by; }

static void coordinates(const Space *s, int64_t point, int64_t *at) {
    for (int l = LOOPS - 1; l >= 0; point /= s->sizes[l--]) at[l] = point % s->sizes[l];
}

/* As generated code would, which divides nothing that is negative. */
static int64_t value_of(const Index *index, const int64_t *at) {
    int64_t sum = index->constant;
    FOR_EACH_OF (term, index->terms, index->count) {
        const Atom *atom = term->atom;
        int64_t x = atom->of ? value_of(atom->of, at) : at[atom->which];
        CHECK(x >= 0);
        sum += term->factor * (!atom->of ? x : atom->kind == ATOM_QUOTIENT ? x / atom->by : x % atom->by);
    }
    return sum;
}

static Sample draw(Space *s, int depth) {
    static const int64_t factors[] = {1, 1, 2, 3, 4, 4, 6, 8, 12, 24};
    Sample x = {.values = arena_array(s->pool.arena, int64_t, s->points)};
    int64_t kind = depth ? 1 + below(s, 5) : 0, by = factors[below(s, COUNT(factors))], at[LOOPS];
    if (!kind) {
        int loop = (int)below(s, LOOPS);
        x.index = index_variable(&s->pool, loop, s->sizes[loop]);
        for (int64_t p = 0; p < s->points; x.values[p++] = at[loop]) coordinates(s, p, at);
        return x;
    }
    Sample a = draw(s, depth - 1);
    if (kind == 1) {
        int64_t shift = below(s, 17) - 8;
        x.index = index_affine(&s->pool, a.index, by, shift);
        for (int64_t p = 0; p < s->points; p++) x.values[p] = a.values[p] * by + shift;
    } else if (kind <= 3) {
        Sample b = draw(s, (int)below(s, depth));
        by *= below(s, 6) ? 1 : -1;
        x.index = index_rejoin(&s->pool, index_add(&s->pool, a.index, b.index, by));
        for (int64_t p = 0; p < s->points; p++) x.values[p] = a.values[p] + b.values[p] * by;
    } else {
        x.index = (kind == 4 ? index_divide : index_modulo)(&s->pool, a.index, by);
        for (int64_t p = 0; p < s->points; p++)
            x.values[p] = kind == 4 ? floored(a.values[p], by) : a.values[p] - floored(a.values[p], by) * by;
    }
    return x;
}

static bool keeps_its_lanes(const Space *s, const Sample *x, int width) {
    Lanes lanes = index_lanes(x->index, LOOPS - 1, width, NULL);
    for (int64_t p = 0; p < s->points && lanes != LANES_SCATTERED; p++) {
        int64_t lane = p % width, first = x->values[p - lane];
        if (lanes == LANES_UNIFORM ? x->values[p] != first : x->values[p] != first + lane || first % width)
            return false;
    }
    return true;
}

static bool is_right(Space *s, const Sample *x) {
    const LoopGroup groups[] = {{VAR_ROW, 1, {1}, {s->sizes[1]}, s->sizes[1]},
                                {VAR_COLUMN, 2, {0, 2}, {s->sizes[0], s->sizes[2]}, s->sizes[0] * s->sizes[2]}};
    const Index *regrouped = index_regroup(&s->pool, x->index, groups, COUNT(groups));
    for (int64_t p = 0; p < s->points; p++) {
        int64_t at[VAR_MICROBATCH + 1], value = x->values[p];
        coordinates(s, p, at);
        at[VAR_ROW] = at[1];
        at[VAR_COLUMN] = at[0] * s->sizes[2] + at[2];
        if (!CHECK_EQ(value_of(x->index, at), value) || !CHECK_EQ(value_of(regrouped, at), value) ||
            !CHECK(x->index->low <= value && value <= x->index->high))
            return false;
    }
    return s->sizes[LOOPS - 1] % 4 || CHECK(keeps_its_lanes(s, x, 4));
}

static void simplifying_keeps_values_ranges_and_lanes(void) {
    for (uint64_t seed = 0, right = true; seed < EXPRESSIONS && right; seed++) {
        Arena arena = {0};
        Space s = {index_pool(&arena, &arena), seed, .points = 1};
        for (int l = 0; l < LOOPS; s.points *= s.sizes[l++])
            s.sizes[l] = (int64_t[]){1, 2, 3, 4, 5, 8, 12}[below(&s, 7)];
        Sample x = draw(&s, 1 + (int)(seed % 6));
        if (!(right = is_right(&s, &x))) fprintf(stderr, "  with seed %d\n", (int)seed);
        arena_free(&arena);
    }
}

static void a_reshape_and_its_inverse_cancel(void) {
    Arena arena = {0};
    IndexPool pool = index_pool(&arena, &arena);
    const Index *row = index_variable(&pool, 0, 7), *column = index_variable(&pool, 1, 12);
    const Index *flat = index_add(&pool, column, row, 12);
    CHECK(index_divide(&pool, flat, 12) == row && index_modulo(&pool, flat, 12) == column);
    const Index *outer = index_divide(&pool, flat, 7), *inner = index_modulo(&pool, flat, 7);
    CHECK(index_rejoin(&pool, index_add(&pool, inner, outer, 7)) == flat);
    CHECK_EQ(index_lanes(flat, 1, 4, NULL), LANES_CONSECUTIVE);
    index_divide(&pool, column, 4);
    CHECK(pool.cut_loop == 1 && pool.cut_inner == 4);
    arena_free(&arena);
}

int main(void) {
    RUN(simplifying_keeps_values_ranges_and_lanes);
    RUN(a_reshape_and_its_inverse_cancel);
    return test_summary();
}
