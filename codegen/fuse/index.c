#include "codegen/fuse/index.h"

#include <stdlib.h>

enum { LOCAL_TERMS = 24 };

static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

IndexPool index_pool(Arena *arena, Arena *scratch) {
    return (IndexPool){.arena = arena, .atom_ids = {.arena = scratch}, .index_ids = {.arena = scratch}};
}

/* The terms are in the order of their atoms, and none is zero. */
static const Index *intern(IndexPool *pool, const Term *terms, int count, int64_t constant) {
    int64_t local[2 * LOCAL_TERMS + 1];
    int64_t *key = count <= LOCAL_TERMS ? local : arena_array(pool->arena, int64_t, 2 * count + 1);
    int length = 0;
    key[length++] = constant;
    for (int i = 0; i < count; i++) {
        key[length++] = terms[i].atom->id;
        key[length++] = terms[i].factor;
    }
    int *id = map_slot(&pool->index_ids, key, (size_t)length * sizeof *key);
    if (*id != MAP_ABSENT) return pool->indices.items[*id];

    Index *index = arena_new(pool->arena, Index);
    *id = pool->indices.count;
    *index = (Index){*id, count, constant, constant, constant, 0, NULL};
    index->terms = arena_copy(pool->arena, terms, (size_t)count * sizeof *terms);
    for (int i = 0; i < count; i++) {
        *(terms[i].factor < 0 ? &index->low : &index->high) += terms[i].factor * terms[i].atom->high;
        index->variables |= terms[i].atom->variables;
    }
    pool->largest = max64(pool->largest, max64(index->high, -index->low));
    vec_push(pool->index_ids.arena, &pool->indices, index);
    return index;
}

static const Index *only(IndexPool *pool, const Atom *atom) { return intern(pool, &(Term){atom, 1}, 1, 0); }

static const Index *from_atom(IndexPool *pool, Atom atom) {
    if (atom.high == 0) return index_constant(pool, 0);
    int64_t key[] = {atom.kind, atom.of ? atom.of->id : atom.which, atom.by, atom.high};
    int *id = map_slot(&pool->atom_ids, key, sizeof key);
    if (*id == MAP_ABSENT) {
        *id = atom.id = pool->atoms.count;
        const Atom *kept = arena_copy(pool->arena, &atom, sizeof atom);
        vec_push(pool->atom_ids.arena, &pool->atoms, kept);
    }
    return only(pool, pool->atoms.items[*id]);
}

const Index *index_constant(IndexPool *pool, int64_t constant) { return intern(pool, NULL, 0, constant); }

const Index *index_variable(IndexPool *pool, int variable, int64_t size) {
    return from_atom(pool, (Atom){ATOM_VARIABLE, .which = variable, .high = size - 1, .variables = 1u << variable});
}

const Index *index_value(IndexPool *pool, int value, int64_t size, uint32_t variables) {
    return from_atom(pool, (Atom){ATOM_VALUE, .which = value, .high = size - 1, .variables = variables});
}

static Term *term_space(IndexPool *pool, Term *local, int count) {
    return count <= LOCAL_TERMS ? local : arena_array(pool->arena, Term, count);
}

const Index *index_add(IndexPool *pool, const Index *a, const Index *b, int64_t factor) {
    if (!factor || (!b->count && !b->constant)) return a;
    Term local[LOCAL_TERMS], *terms = term_space(pool, local, a->count + b->count);
    int count = 0;
    for (int i = 0, j = 0; i < a->count || j < b->count;) {
        int order = i == a->count ? 1 : j == b->count ? -1 : a->terms[i].atom->id - b->terms[j].atom->id;
        Term term = {order <= 0 ? a->terms[i].atom : b->terms[j].atom, 0};
        if (order <= 0) term.factor += a->terms[i++].factor;
        if (order >= 0) term.factor += b->terms[j++].factor * factor;
        if (term.factor) terms[count++] = term;
    }
    return intern(pool, terms, count, a->constant + b->constant * factor);
}

const Index *index_affine(IndexPool *pool, const Index *a, int64_t factor, int64_t constant) {
    return factor == 1 && !constant ? a : index_add(pool, index_constant(pool, constant), a, factor);
}

/* a = quotient * by + rest, where the least value of the rest is in [0, by). */
typedef struct {
    const Index *quotient, *rest;
} Division;

/* A factor that `by` does not divide stays in the rest, or with `splits` only its remainder does. */
static Division share_terms(IndexPool *pool, const Index *a, int64_t by, bool splits) {
    Term local[2][LOCAL_TERMS], *whole = term_space(pool, local[0], a->count),
                                *rest = term_space(pool, local[1], a->count);
    int wholes = 0, rests = 0;
    int64_t least = a->constant;
    FOR_EACH_OF (term, a->terms, a->count) {
        int64_t left = splits || term->factor % by == 0 ? term->factor % by : term->factor;
        if (left != term->factor) whole[wholes++] = (Term){term->atom, term->factor / by};
        if (left) rest[rests++] = (Term){term->atom, left};
        least += min64(0, left * term->atom->high);
    }
    int64_t times = floor_div(least, by);
    Division division = {intern(pool, whole, wholes, times), NULL};
    division.rest = intern(pool, rest, rests, a->constant - times * by);
    return division;
}

/* Splitting settles a sliding window's (59 * tap + place) % 58. */
static Division divide_terms(IndexPool *pool, const Index *a, int64_t by) {
    Division division = share_terms(pool, a, by, false);
    if (division.rest->high < by) return division;
    Division split = share_terms(pool, a, by, true);
    return split.rest->high < by ? split : division;
}

/* The largest divisor of `by` below which the small terms of `a` stay; 1 if there is none. */
static int64_t clean_divisor(IndexPool *pool, const Index *a, int64_t by) {
    int64_t best = 1;
    for (int i = 0; i < a->count; i++) {
        int64_t divisor = gcd64(a->terms[i].factor, by);
        if (divisor > best && divide_terms(pool, a, divisor).rest->high < divisor) best = divisor;
    }
    return best;
}

static void suggest_cut(IndexPool *pool, const Index *a, int64_t by) {
    FOR_EACH_OF (term, a->terms, a->count) {
        if (pool->cut_inner) break;
        const Atom *atom = term->atom;
        if (atom->kind != ATOM_VARIABLE || atom->which >= MAX_LOOPS || term->factor < 0 || by % term->factor) continue;
        int64_t inner = by / term->factor;
        if (inner > atom->high || (atom->high + 1) % inner || a->constant % by) continue;
        pool->cut_loop = atom->which;
        pool->cut_inner = inner;
    }
}

static const Atom *sole_atom(const Index *a, AtomKind kind) {
    bool sole = a->count == 1 && !a->constant && a->terms[0].factor == 1 && a->terms[0].atom->kind == kind;
    return sole ? a->terms[0].atom : NULL;
}

static const Index *divide_rest(IndexPool *pool, const Index *a, int64_t by) {
    if (a->high < by) return index_constant(pool, 0);
    int64_t divisor = clean_divisor(pool, a, by);
    if (divisor > 1) return index_divide(pool, divide_terms(pool, a, divisor).quotient, by / divisor);
    const Atom *inner = sole_atom(a, ATOM_QUOTIENT);
    if (inner) return index_divide(pool, inner->of, inner->by * by);
    suggest_cut(pool, a, by);
    return from_atom(pool, (Atom){ATOM_QUOTIENT, .of = a, .by = by, .high = a->high / by, .variables = a->variables});
}

const Index *index_divide(IndexPool *pool, const Index *a, int64_t by) {
    if (by == 1) return a;
    Division division = divide_terms(pool, a, by);
    return index_add(pool, division.quotient, divide_rest(pool, division.rest, by), 1);
}

const Index *index_modulo(IndexPool *pool, const Index *a, int64_t by) {
    if (a->low >= 0 && a->high < by) return a;
    a = divide_terms(pool, a, by).rest;
    if (a->high < by) return a;
    int64_t divisor = clean_divisor(pool, a, by);
    if (divisor > 1) {
        Division parts = divide_terms(pool, a, divisor);
        return index_add(pool, parts.rest, index_modulo(pool, parts.quotient, by / divisor), divisor);
    }
    const Atom *inner = sole_atom(a, ATOM_REMAINDER);
    if (inner && inner->by % by == 0) return index_modulo(pool, inner->of, by);
    suggest_cut(pool, a, by);
    return from_atom(pool, (Atom){ATOM_REMAINDER, .of = a, .by = by, .high = by - 1, .variables = a->variables});
}

const Index *index_rejoin(IndexPool *pool, const Index *a) {
    for (int i = 0; i < a->count; i++) {
        Term term = a->terms[i];
        if (term.atom->kind != ATOM_REMAINDER) continue;
        const Index *quotient = index_divide(pool, term.atom->of, term.atom->by);
        const Index *without = index_add(pool, a, only(pool, term.atom), -term.factor);
        without = index_add(pool, without, quotient, -term.factor * term.atom->by);
        if (without->count < a->count - 1)
            return index_rejoin(pool, index_add(pool, without, term.atom->of, term.factor));
    }
    return a;
}

/* Neighbouring loops that move the index as one loop would become one quotient and remainder of the variable. */
static const Index *add_group(IndexPool *pool, const Index *sum, const int64_t *factors, const LoopGroup *group) {
    const Index *variable = index_variable(pool, group->variable, group->size);
    int64_t inner = 1;
    for (int i = group->count - 1; i >= 0;) {
        int64_t factor = factors[group->loops[i]], run = group->sizes[i];
        for (i--; i >= 0 && factors[group->loops[i]] == factor * run; i--) run *= group->sizes[i];
        if (factor) sum = index_add(pool, sum, index_modulo(pool, index_divide(pool, variable, inner), run), factor);
        inner *= run;
    }
    return sum;
}

const Index *index_regroup(IndexPool *pool, const Index *a, const LoopGroup *groups, int group_count) {
    int64_t factors[MAX_LOOPS] = {0};
    const Index *sum = index_constant(pool, a->constant);
    FOR_EACH_OF (term, a->terms, a->count) {
        const Atom *atom = term->atom;
        if (atom->kind == ATOM_VARIABLE && atom->which < MAX_LOOPS) {
            factors[atom->which] = term->factor;
        } else if (atom->of) {
            const Index *of = index_regroup(pool, atom->of, groups, group_count);
            of = (atom->kind == ATOM_QUOTIENT ? index_divide : index_modulo)(pool, of, atom->by);
            sum = index_add(pool, sum, of, term->factor);
        } else {
            sum = index_add(pool, sum, only(pool, atom), term->factor);
        }
    }
    for (int g = 0; g < group_count; g++) sum = add_group(pool, sum, factors, &groups[g]);
    return sum;
}

static Lanes atom_lanes(const Atom *atom, int variable, int width, const bool *varies) {
    if (atom->kind == ATOM_VARIABLE) return atom->which == variable ? LANES_CONSECUTIVE : LANES_UNIFORM;
    if (atom->kind == ATOM_VALUE) return varies[atom->which] ? LANES_SCATTERED : LANES_UNIFORM;
    Lanes inner = index_lanes(atom->of, variable, width, varies);
    if (inner != LANES_CONSECUTIVE) return inner;
    if (atom->by % width) return LANES_SCATTERED;
    return atom->kind == ATOM_QUOTIENT ? LANES_UNIFORM : LANES_CONSECUTIVE;
}

Lanes index_lanes(const Index *a, int variable, int width, const bool *varies) {
    int moving = 0;
    bool aligned = a->constant % width == 0;
    FOR_EACH_OF (term, a->terms, a->count) {
        Lanes lanes = atom_lanes(term->atom, variable, width, varies);
        if (lanes == LANES_SCATTERED || (lanes == LANES_CONSECUTIVE && term->factor != 1)) return LANES_SCATTERED;
        if (lanes == LANES_CONSECUTIVE) moving++;
        if (lanes == LANES_UNIFORM && term->factor % width) aligned = false;
    }
    return !moving ? LANES_UNIFORM : moving == 1 && aligned ? LANES_CONSECUTIVE : LANES_SCATTERED;
}
