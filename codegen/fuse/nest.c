/* Makes the nest of one statement, and joins two nests by lining up the loops with which they walk one tensor. */
#include "codegen/fuse/body.h"

bool nest_cut(Nest *nest, int loop, int64_t inner) {
    if (nest->loop_count == MAX_LOOPS || nest->sizes[loop] % inner) return false;
    int outer = nest->loop_count++;
    nest->sizes[outer] = nest->sizes[loop] / inner;
    nest->sizes[loop] = inner;
    FOR_EACH (walk, nest->walks) {
        walk->strides[outer] = walk->strides[loop] * inner;
        walk->loops |= (walk->loops >> loop & 1) << outer;
    }
    return true;
}

static Walk walk_of(WalkKind kind, int node, int statement, const Index *offset, uint32_t guard_loops, bool guarded) {
    Walk walk = {kind, node, statement, !guarded, .loops = (offset->variables | guard_loops) & ((1u << MAX_LOOPS) - 1)};
    walk.offset = offset->constant;
    FOR_EACH_OF (term, offset->terms, offset->count) {
        if (term->atom->kind == ATOM_VARIABLE && term->atom->which < MAX_LOOPS)
            walk.strides[term->atom->which] = term->factor;
        else
            walk.exact = false;
    }
    return walk;
}

static void add_walks(Plan *plan, Nest *nest, const Body *body, int statement) {
    FOR_EACH (store, body->stores)
        vec_push(plan->arena, &nest->walks,
                 walk_of(WALK_WRITE, store->node, statement, store->offset, 0, store->guard != NO_EXPR));
    const bool *live = live_exprs(body->pool.arena, body);
    FOR_EACH (expr, body->exprs) {
        if (expr->kind != EXPR_LOAD || expr->node == statement || !live[expr - body->exprs.items]) continue;
        Walk walk = walk_of(WALK_READ, expr->node, statement, expr->index, expr->variables, expr->args[0] != NO_EXPR);
        walk.counts = !nest_find(nest, WALK_READ, expr->node);
        plan->values[expr->node].readers += walk.counts;
        vec_push(plan->arena, &nest->walks, walk);
    }
    nest->operations = body->exprs.count;
}

Nest *nest_for(Plan *plan, int node) {
    Nest *nest = arena_new(plan->arena, Nest);
    const Shape *shape = statement_domain(plan, node);
    Walk domain = {WALK_DOMAIN, node, node, .exact = true};
    int64_t stride = shape_elements(shape);
    for (int d = 0; d < shape->rank; d++) {
        if (shape->dims[d] == 1) continue;
        domain.strides[nest->loop_count] = stride /= shape->dims[d];
        nest->sizes[nest->loop_count++] = shape->dims[d];
    }
    domain.loops = all_loops(nest);
    vec_push(plan->arena, &nest->walks, domain);
    for (bool settled = false; !settled;) {
        const Body *body = build_body(&plan->scratch, plan, nest, NULL);
        settled = !body->pool.cut_inner || !nest_cut(nest, body->pool.cut_loop, body->pool.cut_inner);
        if (settled) add_walks(plan, nest, body, node);
        arena_reset(&plan->scratch);
    }
    return nest;
}

const Walk *nest_find(const Nest *nest, WalkKind kind, int node) {
    FOR_EACH (walk, nest->walks)
        if (walk->kind == kind && walk->node == node) return walk;
    return NULL;
}

bool walks_agree(const Nest *nest, const Walk *a, const Walk *b) {
    return a->exact && b->exact && a->offset == b->offset &&
           !memcmp(a->strides, b->strides, (size_t)nest->loop_count * sizeof *a->strides);
}

int64_t walk_bytes(const Plan *plan, const Nest *nest, const Walk *walk) {
    const Node *node = plan_node(plan, walk->node);
    int64_t elements = 1;
    for (int l = 0; l < nest->loop_count; l++) elements *= walk->loops >> l & 1 ? nest->sizes[l] : 1;
    return min64(elements, shape_elements(&node->shape)) * dtype_bytes(node->dtype);
}

/* Statements come in order, so a write comes before the reads of what it wrote. */
void find_memory_walks(Plan *plan, Nest *nest) {
    FOR_EACH (walk, nest->walks) plan->values[walk->node].seen = (Seen){0};
    FOR_EACH (walk, nest->walks) {
        Seen *seen = &plan->values[walk->node].seen;
        seen->written |= walk->kind == WALK_WRITE;
        if (walk->kind != WALK_READ) continue;
        seen->readers += walk->counts;
        walk->in_memory = !seen->written;
        walk->leads = walk->in_memory && !seen->first_read;
        if (walk->leads) seen->first_read = (int)(walk - nest->walks.items);
        for (const Walk *other = nest->walks.items + seen->first_read; walk->in_memory && other < walk; other++)
            walk->in_memory = other->kind != WALK_READ || other->node != walk->node || !walks_agree(nest, other, walk);
    }
    FOR_EACH (walk, nest->walks) {
        const Value *value = &plan->values[walk->node];
        if (walk->kind == WALK_WRITE)
            walk->in_memory = walk->leads = value->buffer || value->seen.readers < value->readers;
    }
}

int nest_buffers(const Nest *nest) {
    int count = 0;
    FOR_EACH (walk, nest->walks) count += walk->leads;
    return count;
}

bool nest_overwrites_safely(const Plan *plan, const Nest *nest, int only) {
    FOR_EACH (write, nest->walks) {
        int buffer = plan->values[write->node].buffer;
        if (write->kind != WALK_WRITE || !replaces_input(plan, buffer) || (only && buffer != only)) continue;
        FOR_EACH (read, nest->walks) {
            if (read->kind != WALK_READ || read->node == write->node || plan->values[read->node].buffer != buffer)
                continue;
            if (write->loops != all_loops(nest) || !walks_agree(nest, read, write)) return false;
        }
    }
    return true;
}

typedef struct {
    Arena *arena;
    Nest nests[2];             /* they share the originals' walks until a loop is cut */
    int partner[2][MAX_LOOPS]; /* the other nest's loop, or -1 */
} Pairing;

/* The innermost loop without a partner, among those that the walk moves along or else those that it does not. */
static int next_loop(const Pairing *p, int side, int walk, bool moving) {
    const Nest *nest = &p->nests[side];
    const Walk *linked = &nest->walks.items[walk], *order = linked;
    if (!moving) /* by the first statement that spans them all */
        for (order = nest->walks.items; order->kind != WALK_DOMAIN || order->loops != all_loops(nest);) order++;
    int best = -1;
    for (int l = 0; l < nest->loop_count; l++)
        if (p->partner[side][l] < 0 && (linked->strides[l] != 0) == moving &&
            (best < 0 || order->strides[l] < order->strides[best]))
            best = l;
    return best;
}

static bool cut_a_copy(Pairing *p, int side, int loop, int64_t inner) {
    Nest *nest = &p->nests[side];
    nest->walks.items = arena_copy(p->arena, nest->walks.items, (size_t)nest->walks.count * sizeof(Walk));
    return nest_cut(nest, loop, inner);
}

static bool pair_loops(Pairing *p, const int walks[2], bool moving) {
    for (bool first = true;; first = false) {
        int a = next_loop(p, 0, walks[0], moving), b = next_loop(p, 1, walks[1], moving);
        /* One nest may have loops beyond all of the other's. */
        if (a < 0 || b < 0) return a == b || (!moving && first);
        if (p->nests[0].walks.items[walks[0]].strides[a] != p->nests[1].walks.items[walks[1]].strides[b]) return false;
        int64_t size_a = p->nests[0].sizes[a], size_b = p->nests[1].sizes[b];
        if (size_a != size_b && !(size_a > size_b ? cut_a_copy(p, 0, a, size_b) : cut_a_copy(p, 1, b, size_a)))
            return false;
        p->partner[0][a] = b;
        p->partner[1][b] = a;
    }
}

/* A statement's walks stand together, so merging the two lists by statement keeps each after what it reads. */
static void merge_walks(Arena *arena, const Pairing *p, int wide, Nest *joined) {
    const Nest *a = &p->nests[wide], *b = &p->nests[!wide];
    joined->walks.count = joined->walks.capacity = a->walks.count + b->walks.count;
    joined->walks.items = arena_array(arena, Walk, joined->walks.count);
    int i = 0, j = 0;
    FOR_EACH (walk, joined->walks) {
        if (j == b->walks.count || (i < a->walks.count && a->walks.items[i].statement < b->walks.items[j].statement)) {
            *walk = a->walks.items[i++];
            continue;
        }
        const Walk *from = &b->walks.items[j++];
        *walk = (Walk){from->kind, from->node, from->statement, from->exact, from->counts, .offset = from->offset};
        for (int l = 0; l < b->loop_count; l++) {
            walk->strides[p->partner[!wide][l]] = from->strides[l];
            walk->loops |= (from->loops >> l & 1) << p->partner[!wide][l];
        }
    }
}

Nest *nest_join(Arena *arena, const Nest *a, int a_walk, const Nest *b, int b_walk) {
    if (a->walks.items[a_walk].offset != b->walks.items[b_walk].offset) return NULL;
    Pairing p = {arena, {*a, *b}, {{0}}};
    memset(p.partner, -1, sizeof p.partner);
    const int walks[] = {a_walk, b_walk};
    if (!pair_loops(&p, walks, true) || !pair_loops(&p, walks, false)) return NULL;
    int wide = p.nests[1].loop_count > p.nests[0].loop_count;
    Nest *joined = arena_copy(arena, &p.nests[wide], sizeof *joined);
    joined->operations = a->operations + b->operations;
    merge_walks(arena, &p, wide, joined);
    return joined;
}
