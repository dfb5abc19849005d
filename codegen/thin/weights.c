/* Finds how to read weights that are some function of the graph's inputs.
 *
 * Nothing here knows a format. Probing which element of memory each k reads shows how weights are packed, and so which
 * of them lie in 16 bytes. Each weight of such a chunk is then evaluated on its own. That settles every choice between
 * the operands of a concat, and leaves loads at constant distances from each other, which are joined into vectors. */
#include "codegen/thin/thin.h"

enum { MOST_CHUNK_WORDS = 20, MOST_ROW_WORDS = 4, MOST_STREAMS = 6, MOST_PACKED = 16 };
enum { MOST_TABLES = 3, LARGEST_TABLE = 4096 };

/* Even where some other step has stored a part of them. */
static int compute_from_inputs(BodyBuilder *b, int node, const Point *at, int guard) {
    return b->plan->values[node].made == MADE_BEFORE ? NO_EXPR : settled_value(b, node, compute_at(b, node, at, guard));
}

static BodyBuilder weight_builder(Arena *arena, const Plan *plan) {
    BodyBuilder b = new_body_builder(arena, arena, plan, NULL, NULL);
    b.intercept = compute_from_inputs;
    return b;
}

static int weight_at(BodyBuilder *b, const ThinProduct *p, const Index *row, const Index *k) {
    Point at = operand_point(b, p, p->weight, row, k);
    int inside = make_within(b, k, p->depth), weight = value_at(b, weight_of(b->plan, p), &at, inside);
    Dtype dtype = plan_node(b->plan, weight_of(b->plan, p))->dtype;
    return inside == NO_EXPR ? weight : make_choice(b, dtype, inside, weight, make_constant(b, dtype, (Scalar){0}));
}

static bool *needed_by(Arena *arena, const Body *body, const int *roots, int count) {
    bool *needed = arena_array(arena, bool, body->exprs.count);
    for (int i = 0; i < count; i++) needed[roots[i]] = true;
    mark_needed(body, needed, NULL);
    return needed;
}

typedef struct {
    int node;
    int64_t offset;
} Address;

/* Of the largest tensor that weight k of the first row reads. */
static Address probe(BodyBuilder *b, const ThinProduct *p, int64_t k) {
    int weight = weight_at(b, p, index_constant(b->pool, 0), index_constant(b->pool, k));
    const bool *needed = needed_by(b->arena, b->body, &weight, 1);
    Address largest = {NO_NODE, 0};
    FOR_EACH (expr, b->body->exprs) {
        if (expr->kind != EXPR_LOAD || !needed[expr - b->body->exprs.items]) continue;
        if (largest.node == NO_NODE ||
            node_bytes(plan_node(b->plan, expr->node)) > node_bytes(plan_node(b->plan, largest.node)))
            largest = (Address){expr->node, expr->index->constant};
    }
    return largest;
}

/* How many of k = 0, step, 2 * step and so on read one element: a power of two. */
static int packed_at(BodyBuilder *b, const ThinProduct *p, Address first, int64_t step) {
    int count = 1;
    for (; count < MOST_PACKED && p->depth % (2 * count * step) == 0; count *= 2) {
        Address next = probe(b, p, (2 * count - 1) * step);
        if (next.node != first.node || next.offset != first.offset) break;
    }
    return count;
}

bool choose_chunk(Arena *arena, const Plan *plan, const ThinProduct *p, Weights *weights) {
    BodyBuilder b = weight_builder(arena, plan);
    Address first = probe(&b, p, 0);
    if (first.node == NO_NODE) return false;
    Dtype stored = plan_node(plan, first.node)->dtype;
    int packed = dtype_is_integer(stored) ? packed_at(&b, p, first, 1) : 1;
    Chunk chunk = {.folds = 1, .fold_distance = p->depth};
    for (int64_t distance = PIECE; dtype_is_integer(stored) && packed == 1 && chunk.folds == 1 && distance < p->depth;
         distance += PIECE)
        if (p->depth % distance == 0 && (chunk.folds = packed_at(&b, p, first, distance)) > 1)
            chunk.fold_distance = distance;
    int64_t run = min64(16 / dtype_bytes(stored) * packed, MAX_CHUNK / chunk.folds);
    /* cuBLASLt reads plain weights as well as any, if they do not lie along k in whole pieces. */
    bool is_plain = view_root(plan->graph, weight_of(plan, p)) == first.node;
    if (is_plain && (p->depth % PIECE || probe(&b, p, 1).offset != first.offset + 1)) return false;
    for (chunk.run = (int)max64(gcd64(run, chunk.fold_distance), PIECE);
         chunk.run >= PIECE && chunk_size(chunk) <= MAX_CHUNK; chunk.run /= 2)
        if (build_weights(arena, plan, p, chunk, weights)) return true;
    return false;
}

static bool reads_values(const Index *index) {
    FOR_EACH_OF (term, index->terms, index->count)
        if (term->atom->kind == ATOM_VALUE || (term->atom->of && reads_values(term->atom->of))) return true;
    return false;
}

/* For each expression: whether it depends on something that is loaded. */
static bool *find_loaded(Arena *arena, const Body *body) {
    bool *loaded = arena_array(arena, bool, body->exprs.count);
    for (int i = 0; i < body->exprs.count; i++) {
        const Expr *expr = &body->exprs.items[i];
        loaded[i] = expr->kind == EXPR_LOAD || (expr->index && reads_values(expr->index));
        for (int a = 0; a < EXPR_ARGS; a++) loaded[i] |= expr->args[a] != NO_EXPR && loaded[expr->args[a]];
    }
    return loaded;
}

static bool differ_by_a_constant(const Expr *a, const Expr *b) {
    return b->kind == EXPR_LOAD && a->node == b->node && a->args[0] == b->args[0] &&
           a->index->count == b->index->count &&
           !memcmp(a->index->terms, b->index->terms, (size_t)a->index->count * sizeof(Term));
}

/* The widest aligned vector around a load whose elements the chunk all needs. */
static int vector_width(const Body *body, const bool *needed, const Expr *load) {
    int64_t width = 16 / dtype_bytes(load->dtype), at = load->index->constant;
    for (int i = 0; i < load->index->count; i++) width = gcd64(width, load->index->terms[i].factor);
    for (; width > 1; width /= 2) {
        int found = 0;
        FOR_EACH (other, body->exprs)
            found += needed[other - body->exprs.items] && differ_by_a_constant(load, other) &&
                     (other->index->constant & -width) == (at & -width);
        if (found == width) break;
    }
    return (int)width;
}

static void add_to_vector(Arena *arena, Weights *weights, const bool *needed, int index) {
    Body *body = weights->body;
    const Expr *load = &body->exprs.items[index];
    int width = vector_width(body, needed, load), lane = (int)(load->index->constant & (width - 1)), stream = 0, at = 0;
    while (stream < weights->streams.count && weights->streams.items[stream].node != load->node) stream++;
    if (stream == weights->streams.count)
        vec_push(arena, &weights->streams, (Stream){load->node, max64(0, load->index->constant - lane)});
    const Index *offset = index_affine(&body->pool, load->index, 1, -lane - weights->streams.items[stream].offset);
    Vector vector = {stream, load->args[0], width, offset, !(load->variables >> VAR_COLUMN & 1)};
    for (; at < weights->vectors.count; at++) {
        const Vector *known = &weights->vectors.items[at];
        if (known->stream == stream && known->guard == vector.guard && known->offset == offset) break;
    }
    weights->vector_of[index] = at;
    weights->lane_of[index] = lane;
    if (at < weights->vectors.count) return;
    vec_push(arena, &weights->vectors, vector);
    *(vector.of_row ? &weights->row_words : &weights->chunk_words) +=
        (int)ceil_div(width * dtype_bytes(load->dtype), 4);
}

static void add_table(Arena *arena, Weights *weights, int node) {
    FOR_EACH (table, weights->tables)
        if (*table == node) return;
    vec_push(arena, &weights->tables, node);
}

bool build_weights(Arena *arena, const Plan *plan, const ThinProduct *p, Chunk chunk, Weights *weights) {
    BodyBuilder b = weight_builder(arena, plan);
    Body *body = b.body;
    int size = chunk_size(chunk);
    *weights = (Weights){chunk, .body = body};
    const Index *row = index_variable(b.pool, VAR_ROW, p->columns);
    const Index *number = index_variable(b.pool, VAR_COLUMN, ceil_div(p->depth, size));
    int64_t runs = ceil_div(chunk.fold_distance, chunk.run);
    const Index *first = index_affine(b.pool, index_modulo(b.pool, number, runs), chunk.run, 0);
    first = index_add(b.pool, first, index_divide(b.pool, number, runs), chunk.folds * chunk.fold_distance);
    for (int i = 0; i < size; i++)
        weights->elements[i] =
            weight_at(&b, p, row, index_affine(b.pool, first, 1, i / chunk.run * chunk.fold_distance + i % chunk.run));
    body->varies = arena_array(arena, bool, body->exprs.count);
    weights->vector_of = arena_array(arena, int, body->exprs.count);
    weights->lane_of = arena_array(arena, int, body->exprs.count);
    const bool *needed = needed_by(arena, body, weights->elements, size), *loaded = find_loaded(arena, body);
    for (int i = 0; i < body->exprs.count; i++) {
        Expr *expr = &body->exprs.items[i];
        weights->vector_of[i] = -1;
        if (!needed[i] || expr->kind != EXPR_LOAD) continue;
        const Node *node = plan_node(plan, expr->node);
        if (reads_values(expr->index) || (expr->args[0] != NO_EXPR && loaded[expr->args[0]])) {
            if (node_bytes(node) > LARGEST_TABLE) return false;
            add_table(arena, weights, expr->node);
        } else if (node->op == OP_CONSTANT && !expr->index->count && expr->args[0] == NO_EXPR) {
            expr->kind = EXPR_CONSTANT; /* such as one of a list of shifts */
            expr->constant = node->attrs->values[expr->index->constant];
        } else {
            add_to_vector(arena, weights, needed, i);
        }
    }
    return weights->chunk_words && weights->chunk_words <= MOST_CHUNK_WORDS && weights->row_words <= MOST_ROW_WORDS &&
           weights->streams.count <= MOST_STREAMS && weights->tables.count <= MOST_TABLES;
}
