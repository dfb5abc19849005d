/* Sorts a nest's loops into rows and columns, and checks that its statements can share them.
 *
 * Columns run along memory. A statement may use a row's total within that row, which then stays in one block. A total
 * over columns or over everything is known only when all blocks are done, so only what has its shape may follow it.
 *
 * Where statements divide the loops in three, a row is cut into segments. A norm beside scales for 128 values has
 * segments of 128. With scales for 128 values of a column too, a "row" is a square of 128 by 128. */
#include "codegen/fuse/tiling.h"
#include "codegen/sparse/sparse.h"
#include "codegen/tuning.h"

enum { MAX_MEMBERS = 64, MAX_PASSES = 8, MAX_ROW_WORDS = 24, READ_WEIGHT = 4 };
enum { MOST_KINDS = 3, SHORTEST_SEGMENT = 4, SHORTEST_LONE_RUN = 16 };

static const char DIFFERENT_DIMS[] = "they reduce along different dims";

static uint32_t group_mask(const LoopGroup *group) {
    uint32_t mask = 0;
    for (int i = 0; i < group->count; i++) mask |= 1u << group->loops[i];
    return mask;
}

Span span_of(const Tiling *tiling, uint32_t loops) {
    uint32_t rows = group_mask(&tiling->rows), columns = group_mask(&tiling->columns);
    if (loops == (rows | columns)) return SPAN_FULL;
    if (loops == rows) return SPAN_ROW;
    if (loops == (rows | (columns & ~tiling->segment_loops))) return SPAN_SEGMENT;
    if (loops == (rows | tiling->segment_loops)) return SPAN_STRIPE;
    return loops ? SPAN_COLUMN : SPAN_SCALAR;
}

bool walk_is_transposed(const Nest *nest, const Tiling *tiling, const Walk *walk) {
    return tiling->tile_loop >= 0 && walk->kind != WALK_DOMAIN && walk->exact && walk->loops == all_loops(nest) &&
           walk->strides[tiling->tile_loop] == 1;
}

int accumulator_words(const Plan *plan, int index) {
    const Node *node = plan_node(plan, index), *x = graph_arg(plan->graph, node, 0);
    if (node->op == OP_WELFORD) return 3;
    if (node->op == OP_MAX_SUM_EXP) return 2;
    if (node->op == OP_ARGMAX) return x->dtype == DT_I64 || shape_elements(&x->shape) > INT32_MAX ? 4 : 2;
    return x->dtype == DT_I64 ? 2 : 1;
}

/* The loops that a walk spans, for telling rows from columns; all of them if it has no say. */
static uint32_t spanned(const Plan *plan, const Nest *nest, const Walk *walk) {
    bool reduced = walk->kind == WALK_WRITE && is_whole_reduction(plan, walk->statement);
    return walk->kind == WALK_DOMAIN || reduced ? walk->loops : all_loops(nest);
}

typedef struct {
    const Plan *plan;
    const Nest *nest;
    int64_t *bytes;             /* for each walk: what it moves in memory */
    int64_t along[MAX_LOOPS];   /* for each loop: the bytes that are contiguous along it, reads counting more */
    const Walk *heaviest;       /* gives the loops their order */
    uint32_t side;              /* the loops that some statement keeps or spans alone; 0 if none does */
    uint32_t kinds[MOST_KINDS]; /* sets of loops that no statement tells apart */
    int kind_count;
    bool reduces;
} Survey;

static bool divide_kinds(Survey *s, uint32_t loops) {
    for (int k = s->kind_count - 1; k >= 0; k--) {
        if (!(s->kinds[k] & loops) || !(s->kinds[k] & ~loops)) continue;
        if (s->kind_count == MOST_KINDS) return false;
        s->kinds[s->kind_count++] = s->kinds[k] & ~loops;
        s->kinds[k] &= loops;
    }
    return true;
}

static bool survey_nest(Survey *s) {
    const Nest *nest = s->nest;
    int64_t most = -1;
    for (int w = 0; w < nest->walks.count; w++) {
        const Walk *walk = &nest->walks.items[w];
        uint32_t loops = spanned(s->plan, nest, walk), rest = all_loops(nest) & ~loops;
        if (loops && rest && !s->side) s->side = loops;
        if (!divide_kinds(s, loops)) return false;
        s->reduces |= is_whole_reduction(s->plan, walk->statement);
        s->bytes[w] = walk->in_memory ? walk_bytes(s->plan, nest, walk) : 0;
        int64_t weight = s->bytes[w] * (walk->kind == WALK_READ ? READ_WEIGHT : 1);
        for (int l = 0; l < nest->loop_count; l++) s->along[l] += walk->strides[l] == 1 ? weight : 0;
        if (walk->loops == all_loops(nest) && weight > most) {
            most = weight;
            s->heaviest = walk;
        }
    }
    return true;
}

/* The loop of `among` with the most contiguous bytes; failing that, the innermost. */
static int leading_loop(const Survey *s, uint32_t among) {
    int best = -1;
    for (int l = 0; l < s->nest->loop_count; l++) {
        if (!(among >> l & 1)) continue;
        bool ties = best >= 0 && s->along[l] == s->along[best];
        if (best < 0 || s->along[l] > s->along[best] || (ties && s->heaviest->strides[l] <= s->heaviest->strides[best]))
            best = l;
    }
    return best;
}

static void add_loops(const Survey *s, LoopGroup *group, uint32_t loops, int innermost) {
    while (loops) {
        int outer = -1;
        for (int l = 0; l < s->nest->loop_count; l++)
            if (loops >> l & 1 && l != innermost &&
                (outer < 0 || s->heaviest->strides[l] > s->heaviest->strides[outer]))
                outer = l;
        if (outer < 0) outer = innermost;
        loops &= ~(1u << outer);
        group->loops[group->count] = outer;
        group->size *= group->sizes[group->count++] = s->nest->sizes[outer];
    }
}

/* The loop, other than `vector`, along which whole tensors are contiguous; -1 if there is none. */
static int crossing_loop(const Survey *s, int vector) {
    int best = -1;
    int64_t most = 0;
    for (int w = 0; w < s->nest->walks.count; w++) {
        const Walk *walk = &s->nest->walks.items[w];
        if (!walk->exact || walk->loops != all_loops(s->nest) || s->bytes[w] <= most) continue;
        for (int l = 0; l < s->nest->loop_count; l++) {
            if (l == vector || walk->strides[l] != 1 || walk->strides[vector] == 1) continue;
            best = l;
            most = s->bytes[w];
        }
    }
    return best;
}

/* The loops along which an update's targets may collide. */
static uint32_t colliding_loops(const Plan *plan, const Nest *nest) {
    const Walk *domain = nest->walks.items;
    const Node *node = plan_node(plan, domain->node);
    const Shape *shape = &graph_arg(plan->graph, node, node->op == OP_INDEX_ADD ? 2 : 1)->shape;
    int dims = node->op == OP_INDEX_ADD ? graph_arg(plan->graph, node, 1)->shape.rank : 1;
    int64_t inner = 1, outer = 1;
    for (int d = shape->rank - 1; d >= node->attrs->dim; d--) {
        outer *= shape->dims[d];
        if (d >= node->attrs->dim + dims) inner = outer;
    }
    uint32_t loops = 0;
    for (int l = 0; l < nest->loop_count; l++)
        loops |= (uint32_t)(domain->strides[l] >= inner && domain->strides[l] < outer) << l;
    return loops;
}

/* `vector` and the loops that whole tensors have inside `loop`. */
static uint32_t loops_inside(const Survey *s, int loop, int vector) {
    uint32_t inside = 1u << vector;
    for (int l = 0; l < s->nest->loop_count; l++)
        inside |= (uint32_t)(s->heaviest->strides[l] < s->heaviest->strides[loop]) << l;
    return inside;
}

static Tiling blank_tiling(int tile_loop) {
    return (Tiling){{VAR_ROW, .size = 1}, {VAR_COLUMN, .size = 1}, .segment = 1, .tile_loop = tile_loop};
}

static Tiling orient(Survey *s, int vector, bool transposes) {
    const Nest *nest = s->nest;
    uint32_t columns = all_loops(nest);
    const Node *first = plan_node(s->plan, nest->walks.items->node);
    Tiling t = blank_tiling(transposes && vector >= 0 && first->op != OP_SCATTER ? crossing_loop(s, vector) : -1);
    if (updates_in_order(first)) {
        t.in_order = true;
        t.tile_loop = -1;
        columns &= ~colliding_loops(s->plan, nest);
        add_loops(s, &t.columns, columns, leading_loop(s, columns));
        s->heaviest = nest->walks.items; /* the rows go in their logical order */
        add_loops(s, &t.rows, all_loops(nest) & ~columns, -1);
        return t;
    }
    if (s->side) {
        columns &= s->side >> vector & 1 ? s->side : ~s->side;
        if (t.tile_loop >= 0 && columns >> t.tile_loop & 1) t.tile_loop = -1;
    } else if (t.tile_loop >= 0) {
        columns = loops_inside(s, t.tile_loop, vector);
    }
    add_loops(s, &t.rows, all_loops(nest) & ~columns, t.tile_loop);
    add_loops(s, &t.columns, columns, vector);
    return t;
}

static Tiling orient_in_segments(const Survey *s, int vector, uint32_t rows, uint32_t segment) {
    uint32_t between = all_loops(s->nest) & ~rows & ~segment;
    int crossing = crossing_loop(s, vector);
    Tiling t = blank_tiling(crossing >= 0 && segment >> crossing & 1 ? -1 : crossing);
    t.tile_in_row = t.tile_loop >= 0 && between >> t.tile_loop & 1;
    add_loops(s, &t.rows, rows, t.tile_in_row ? -1 : t.tile_loop);
    add_loops(s, &t.columns, between, t.tile_in_row ? t.tile_loop : -1);
    int64_t segments = t.columns.size;
    add_loops(s, &t.columns, segment, vector);
    t.segment_loops = segment;
    t.segment = t.columns.size / segments;
    return t;
}

typedef struct {
    int node;
    Span domain, span;
    bool reduces, late; /* late: known only when all blocks are done */
    int pass;
} Statement;

static bool ends_a_pass(const Statement *statement) {
    return statement->reduces && (statement->span == SPAN_ROW || statement->span == SPAN_STRIPE);
}

static const char *check_read(const Survey *s, const Walk *read, Statement *reader, const Statement *statements,
                              Demand *d) {
    const Walk *write = nest_find(s->nest, WALK_WRITE, read->node);
    if (!write) return NULL;
    if (!walks_agree(s->nest, read, write)) return "one reads other elements than the other has just computed";
    const Statement *source = statements;
    while (source->node != write->statement) source++;
    if (source->span == SPAN_SCALAR && !source->late) return NULL;
    bool within_row = is_along_rows(reader->domain) && (source->span == SPAN_ROW || is_along_rows(source->span));
    if ((source->span != reader->domain && !within_row) || (source->late && reader->reduces))
        return "one needs a total that is known only when all blocks of the other are done";
    d->needs_whole_rows |= source->pass && (within_row || (reader->reduces && source->span == SPAN_ROW));
    reader->late |= source->late;
    reader->pass = (int)max64(reader->pass, source->pass + ends_a_pass(reader));
    return reader->pass > MAX_PASSES ? "a row would need too many passes" : NULL;
}

static Statement statement_of(const Survey *s, const Walk *domain, Tiling *t, Demand *d) {
    Statement statement = {domain->node, span_of(t, domain->loops),
                           .reduces = is_whole_reduction(s->plan, domain->node)};
    statement.span =
        statement.reduces ? span_of(t, nest_find(s->nest, WALK_WRITE, domain->node)->loops) : statement.domain;
    if (!statement.reduces) return statement;
    const Node *node = plan_node(s->plan, domain->node);
    int words = accumulator_words(s->plan, domain->node);
    statement.late = statement.span == SPAN_COLUMN || statement.span == SPAN_SCALAR;
    statement.pass = ends_a_pass(&statement);
    t->words[statement.span] += words;
    d->most_words = (int)max64(d->most_words, words);
    d->only_extremes[statement.span] &= words == 1 && (node->op == OP_MAX || node->op == OP_MIN);
    d->needs_whole_rows |= statement.domain == SPAN_ROW || statement.span == SPAN_STRIPE;
    return statement;
}

static const char *check_statements(const Survey *s, Tiling *t, Demand *d) {
    Statement statements[MAX_MEMBERS];
    int count = 0;
    FOR_EACH (walk, s->nest->walks) {
        uint32_t loops = spanned(s->plan, s->nest, walk);
        if (span_of(t, loops) == SPAN_COLUMN && loops != group_mask(&t->columns)) return DIFFERENT_DIMS;
        if (walk->kind == WALK_DOMAIN && count == MAX_MEMBERS) return "the kernel would be too long";
        if (walk->kind == WALK_DOMAIN) statements[count++] = statement_of(s, walk, t, d);
        const char *fault = walk->kind == WALK_READ ? check_read(s, walk, &statements[count - 1], statements, d) : NULL;
        if (fault) return fault;
    }
    FOR_EACH_OF (statement, statements, count) {
        if (s->plan->values[statement->node].over_peers && statement->domain != SPAN_FULL)
            return "each thread would fetch the peers' values again";
        d->may_cluster &= !s->plan->values[statement->node].over_peers;
        bool across_rows = statement->domain == SPAN_COLUMN || statement->domain == SPAN_SCALAR;
        /* Every row, or every segment, would compute it again. */
        bool early_column = (statement->domain == SPAN_COLUMN && !statement->late) ||
                            (statement->domain == SPAN_STRIPE && !statement->pass);
        if ((across_rows && statement->reduces) || early_column) return "they loop over different dims";
    }
    int words = 0;
    for (int span = 0; span < SPANS; span++) words += t->words[span];
    return words > MAX_ROW_WORDS ? "the accumulators would not fit in registers" : NULL;
}

/* Returns whether every whole tensor is walked along memory, directly or through a tile. */
static bool measure_accesses(const Survey *s, Tiling *t, Demand *d) {
    int vector = t->columns.count ? t->columns.loops[t->columns.count - 1] : -1;
    bool coalesced = true;
    for (int w = 0; w < s->nest->walks.count; w++) {
        const Walk *walk = &s->nest->walks.items[w];
        int bytes = dtype_bytes(plan_node(s->plan, walk->node)->dtype);
        t->traffic += s->bytes[w];
        if (!s->bytes[w] || vector < 0 || !(walk->loops >> vector & 1)) continue;
        bool is_late = walk->kind == WALK_WRITE && span_of(t, walk->loops) != SPAN_FULL;
        bool transposed = walk_is_transposed(s->nest, t, walk);
        /* Even a row of scales is read by every thread, and would be read piecemeal if it did not fit one access. */
        bool is_major = walk->loops == all_loops(s->nest) || walk->kind == WALK_WRITE || s->bytes[w] * 8 > t->traffic;
        if (!is_late) d->widest_element = (int)max64(d->widest_element, is_major ? bytes : min64(bytes, 4));
        if (transposed) {
            d->transposed_bytes += bytes;
            d->narrowest_transposed = (int)min64(d->transposed_count++ ? d->narrowest_transposed : bytes, bytes);
        } else if (walk->exact && walk->loops == all_loops(s->nest) && walk->strides[vector] != 1) {
            for (int l = 0; l < s->nest->loop_count; l++) coalesced &= walk->strides[l] != 1;
        }
    }
    return coalesced;
}

/* Completes a tiling that has its rows and columns. */
static const char *try_tiling(const Survey *s, TilingRequest request, bool must_coalesce, Tiling *t) {
    Demand demand = {request, .needs_whole_rows = t->tile_in_row, .only_extremes = {true, true, true},
                     .widest_element = 1};
    demand.may_cluster = s->plan->target->arch >= 90 && !s->plan->options.no_hopper && !request.threads;
    const char *fault = check_statements(s, t, &demand);
    if (fault) return fault;
    if (!measure_accesses(s, t, &demand) && must_coalesce) return "one would have to walk a tensor across its layout";
    const Node *first = plan_node(s->plan, s->nest->walks.items->node);
    demand.owners = first->op == OP_INDEX_ADD ? first->shape.dims[first->attrs->dim] : 1;
    demand.usual_threads = tuned_number(s->plan->options.tuning, USUAL_THREADS, "128 256 512",
                                        "threads in a block for %lld x %lld elements", (long long)t->rows.size,
                                        (long long)t->columns.size);
    return choose_geometry(s->plan->target, &demand, t);
}

static const char *try_orientation(Survey *s, int vector, bool transposes, TilingRequest request, bool must_coalesce,
                                   Tiling *t) {
    *t = orient(s, vector, transposes);
    return try_tiling(s, request, must_coalesce, t);
}

static const char *tile_in_two(Survey *s, int vector, TilingRequest request, bool small, bool fused, Tiling *t) {
    const char *fault = try_orientation(s, vector, true, request, fused && !small, t);
    if (!fault) return NULL;
    if (s->side && fused) {
        int other = leading_loop(s, s->side >> vector & 1 ? all_loops(s->nest) & ~s->side : s->side);
        bool is_worth_turning = small || s->reduces || s->along[other];
        if (is_worth_turning && !try_orientation(s, other, true, request, !small, t)) return NULL;
    }
    return (small || !fused) && !try_orientation(s, vector, false, request, false, t) ? NULL : fault;
}

/* Segments that lie apart in memory must be long enough to be worth an access, and so must a tile's columns. */
static bool has_long_runs(const Survey *s, const Tiling *t) {
    int next = t->columns.loops[t->columns.count - __builtin_popcount(t->segment_loops) - 1];
    if (t->tile_in_row && s->nest->sizes[next] < SHORTEST_LONE_RUN) return false;
    return t->segment >= (s->heaviest->strides[next] == t->segment ? SHORTEST_SEGMENT : SHORTEST_LONE_RUN);
}

int64_t tiling_cost(const Target *target, const Tiling *t) {
    int64_t bytes = t->traffic + 2 * t->partial_bytes, idle_factor = max64(1, target->sms / (2 * tiling_blocks(t)));
    return (1 + t->second_launch) * max64(target->launch_ns * target->memory_gb_per_s, 1024) + bytes * idle_factor;
}

/* A segment is the kind of loops that runs along memory. Either of the other two kinds may be the rows. */
static const char *tile_in_three(const Survey *s, int vector, TilingRequest request, bool small, Tiling *best) {
    const char *fault = DIFFERENT_DIMS;
    int inner = 0;
    while (!(s->kinds[inner] >> vector & 1)) inner++;
    for (int rows = 0; rows < MOST_KINDS; rows++) {
        if (rows == inner) continue;
        Tiling t = orient_in_segments(s, vector, s->kinds[rows], s->kinds[inner]);
        if (!has_long_runs(s, &t) || try_tiling(s, request, !small, &t)) continue;
        if (fault || tiling_cost(s->plan->target, &t) < tiling_cost(s->plan->target, best)) *best = t;
        fault = NULL;
    }
    return fault;
}

const char *tile_nest(const Plan *plan, const Nest *nest, TilingRequest request, Tiling *tiling) {
    int64_t bytes[nest->walks.count];
    Survey s = {plan, nest, bytes, .heaviest = nest->walks.items, .kinds = {all_loops(nest)}, .kind_count = 1};
    if (!survey_nest(&s)) return DIFFERENT_DIMS;
    int statements = 0;
    int64_t traffic = 0;
    for (int w = 0; w < nest->walks.count; w++) {
        statements += nest->walks.items[w].kind == WALK_DOMAIN;
        traffic += bytes[w];
    }
    /* A launch costs more than any access pattern of a small tensor. */
    bool small = traffic <= plan->target->shared_bytes_per_block / 8;
    int vector = leading_loop(&s, all_loops(nest));
    if (s.kind_count == MOST_KINDS) return tile_in_three(&s, vector, request, small, tiling);
    const char *fault = tile_in_two(&s, vector, request, small, statements > 1, tiling);
    int crossing = fault && s.side ? crossing_loop(&s, vector) : -1;
    if (crossing < 0 || (s.side >> crossing & 1) != (s.side >> vector & 1)) return fault;
    /* A tensor in the other order tells the columns' loops apart. */
    divide_kinds(&s, loops_inside(&s, crossing, vector) & (s.side >> vector & 1 ? s.side : ~s.side));
    return tile_in_three(&s, vector, request, small, tiling) ? fault : NULL;
}
