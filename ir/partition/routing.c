/* Grouped products in one rank's program. Rows go to the ranks that own their matrices, are sorted into tiles there,
 * and come home afterwards.
 *
 * Work on each row by itself, between two products with the same groups, is done on the tiles too. So a layer of
 * experts dispatches once and returns once, and so does its backward pass. Every value is also written in its own
 * order, and simplify drops whichever form nothing reads. */
#include "ir/grouped.h"
#include "ir/partition/partitioner.h"

enum { MOST_TILE_ROWS = 128, LEAST_TILE_ROWS = 8 };

typedef struct {
    int groups; /* in the old graph, above any reshapes */
    const Attrs *attrs;
    int64_t matrices, rows;  /* that this rank has */
    AxisList traded, shared; /* of the owners: those that cut the rows, and those that all have them */
    int chosen, table;       /* the groups as i32, or -1 for none; the route. 0 until they are made */
    Routing sizes;
} Route;

typedef struct {
    const Graph *old;
    Partitioner p;
    int *home;        /* by old node: the same value in the new graph */
    Route **routes;   /* by old node: that under which it is computed on tiles, or NULL */
    int *tiled;       /* and then the value, as [slots, ...] */
    AxisSet *differs; /* by old node: the axes along which ranks may hold other values */
    Vec(Route *) all_routes;
    bool *is_summed; /* by old node, above any reshapes: an operand of an OP_GROUPED_OUTER */
    Map dispatched, zero_padded;
} Router;

static const Node *old_node(const Router *r, int index) { return graph_node(r->old, index); }

static int above_reshapes(const Router *r, int index) {
    while (old_node(r, index)->op == OP_RESHAPE) index = old_node(r, index)->args[0];
    return index;
}

static bool is_at_hand(const Builder *b, int made) {
    const Node *node = graph_node(b->graph, made);
    bool is_kept =
        node->section == SECTION_BEFORE || (node->section == SECTION_FORWARD && b->origin.section == SECTION_BACKWARD);
    return node->stage == b->origin.stage && (is_kept || node->section == b->origin.section);
}

static int collective(Router *r, Op op, int x, AxisList axes, const char *what) {
    Builder *b = &r->p.b;
    if (!axes.count) return x;
    Attrs attrs = {.group = group_over(&b->graph->mesh, axes)};
    Shape shape = shape_of(b, x);
    if (op == OP_ALL_GATHER) shape.dims[0] *= attrs.group.size;
    if (op == OP_REDUCE_SCATTER) shape.dims[0] /= attrs.group.size;
    return communicate(&r->p, op, x, shape, &attrs, arena_printf(r->p.scratch, "'%s' %s", b->origin.name, what));
}

/* A tile is tall enough for twice an even share, so that most groups take one where rows are few. */
static void make_table(Router *r, Route *route) {
    Builder *b = &r->p.b;
    int groups = build_reshape(b, r->home[route->groups], SHAPE(route->rows));
    int64_t all = route->attrs->group.size ? route->attrs->sizes[0] : route->matrices;
    if (route->attrs->group.size) {
        int exists = build_is_index(b, groups, all);
        route->chosen =
            build_cast(b, build_where(b, exists, groups, build_integer(b, dtype_of(b, groups), -1)), DT_I32);
        groups = collective(r, OP_ALL_GATHER, route->chosen, route->traded, "tells each rank which rows are for it");
        int position = build_cast(b, build_axis_index(b, &route->attrs->group), DT_I32);
        groups = build_binary(b, OP_SUB, groups, build_with_integer(b, OP_MUL, position, route->matrices));
    }
    int64_t rows = shape_of(b, groups).dims[0], share = ceil_div(rows, all), tile_rows = LEAST_TILE_ROWS;
    while (tile_rows < MOST_TILE_ROWS && tile_rows < min64(2 * share, rows)) tile_rows *= 2;
    int64_t expected =
        rows >= all ? route->matrices * ceil_div(share, tile_rows) : ceil_div(rows * route->matrices, all);
    route->table = build_node(b, OP_ROUTE, DT_I32, (Shape){0}, 1, &groups,
                              &(Attrs){.sizes = {route->matrices, tile_rows, expected}});
    route->sizes = routing_of(b->graph, graph_node(b->graph, route->table));
    graph_node(b->graph, route->table)->shape = SHAPE(route->sizes.size);
}

static Route *route_for(Router *r, const Node *node) {
    const Attrs *attrs = node->attrs;
    Route wanted = {above_reshapes(r, node->args[GROUPED_GROUPS]), attrs,
                    .matrices = (node->op == OP_GROUPED ? graph_arg(r->old, node, GROUPED_W) : node)->shape.dims[0]};
    for (int i = r->all_routes.count - 1; i >= 0; i--) {
        Route *known = r->all_routes.items[i];
        if (known->groups == wanted.groups && known->matrices == wanted.matrices && known->attrs->dims == attrs->dims &&
            known->attrs->sizes[0] == attrs->sizes[0] && is_at_hand(&r->p.b, known->table) &&
            axes_equal(&known->attrs->group.axes, &attrs->group.axes))
            return known;
    }
    wanted.rows = shape_elements(&old_node(r, wanted.groups)->shape);
    for (int i = 0; i < attrs->group.axes.count; i++) {
        AxisList *list = attrs->dims >> attrs->group.axes.axes[i] & 1 ? &wanted.traded : &wanted.shared;
        list->axes[list->count++] = attrs->group.axes.axes[i];
    }
    Route *route = arena_copy(r->p.scratch, &wanted, sizeof wanted);
    make_table(r, route);
    vec_push(r->p.scratch, &r->all_routes, route);
    return route;
}

static int table_part(Router *r, const Route *route, int64_t start, Shape shape) {
    return build_reshape(&r->p.b, build_slice(&r->p.b, route->table, 0, start, shape_elements(&shape)), shape);
}

static bool is_fill(const Router *r, int value) {
    const Node *root = old_node(r, old_node(r, value)->root);
    return root->op == OP_CONSTANT && !root->attrs->values;
}

/* A value as [slots, width]. Its elements are runs of that width, each for one row or for several in turn. */
static int on_tiles(Router *r, const Route *route, int value, int64_t width) {
    Builder *b = &r->p.b;
    Shape shape = SHAPE(route->sizes.slots, width);
    if (r->routes[value] == route && shape_elements(&old_node(r, value)->shape) == route->rows * width)
        return build_reshape(b, r->tiled[value], shape);
    if (is_fill(r, value)) {
        const Node *fill = old_node(r, old_node(r, value)->root);
        return build_node(b, OP_CONSTANT, fill->dtype, shape, 0, NULL, fill->attrs);
    }
    int64_t key[] = {route->table, above_reshapes(r, value), width};
    int *known = map_slot(&r->dispatched, key, sizeof key);
    if (*known != MAP_ABSENT && is_at_hand(b, *known)) return *known;
    int rows = build_reshape(b, r->home[value], SHAPE(shape_elements(&old_node(r, value)->shape) / width, width));
    rows = collective(r, OP_ALL_GATHER, rows, route->traded,
                      "takes rows to the ranks that have their matrices, and NCCL must send them all");
    return *known = build_node(b, OP_DISPATCH, dtype_of(b, rows), shape, 2, (int[]){rows, route->table}, NULL);
}

/* Each row has a result on one rank at most, so the sums only bring them together. */
static int come_home(Router *r, const Route *route, int tiles, Shape shape) {
    static const char why[] = "brings results back from the ranks that have the matrices";
    Builder *b = &r->p.b;
    if (!route->traded.count) {
        int rows = build_take(b, tiles, table_part(r, route, 0, SHAPE(route->rows)), 0);
        return build_reshape(b, collective(r, OP_ALL_REDUCE, rows, route->shared, why), shape);
    }
    int rows = build_node(b, OP_RETURN, dtype_of(b, tiles), shape_with(shape_of(b, tiles), 0, route->sizes.rows), 2,
                          (int[]){tiles, route->table}, NULL);
    rows = collective(r, OP_ALL_REDUCE, collective(r, OP_REDUCE_SCATTER, rows, route->traded, why), route->shared, why);
    /* Where peers write the rows, none writes those of no group. */
    int has_group = build_reshape(b, build_with_integer(b, OP_GE, route->chosen, 0), SHAPE(route->rows, 1));
    return build_reshape(b, build_where_else(b, has_group, rows, 0), shape);
}

static int64_t last_size(const Node *node) { return node->shape.dims[node->shape.rank - 1]; }

static int as_tiles(Router *r, const Route *route, int x) {
    return build_reshape(&r->p.b, x, SHAPE(route->sizes.tiles, route->sizes.tile_rows, shape_of(&r->p.b, x).dims[1]));
}

/* A sum over rows needs zeros in the padding. Products take the same tiles, so that they are stored once. */
static int operand_tiles(Router *r, const Route *route, const Node *node, int operand) {
    Builder *b = &r->p.b;
    int value = above_reshapes(r, node->args[operand]);
    int64_t width = last_size(graph_arg(r->old, node, operand)), key[] = {route->table, value, width};
    int tiles = on_tiles(r, route, node->args[operand], width);
    if (!r->is_summed[value] || graph_node(b->graph, tiles)->op == OP_DISPATCH) return as_tiles(r, route, tiles);
    int *known = map_slot(&r->zero_padded, key, sizeof key);
    if (*known != MAP_ABSENT && is_at_hand(b, *known)) return *known;
    int rows = table_part(r, route, route->sizes.rows_at, SHAPE(route->sizes.slots, 1));
    return *known = as_tiles(r, route, build_where_else(b, build_with_integer(b, OP_GE, rows, 0), tiles, 0));
}

static int grouped(Router *r, int index) {
    Builder *b = &r->p.b;
    const Node *node = old_node(r, index);
    Route *route = r->routes[index] = route_for(r, node);
    int args[5] = {operand_tiles(r, route, node, GROUPED_X), r->home[node->args[GROUPED_W]]}, product;
    args[GROUPED_GROUPS] = table_part(r, route, route->sizes.groups_at, SHAPE(route->sizes.tiles, 1));
    if (has_block_scales(node)) {
        args[GROUPED_X_SCALES] = operand_tiles(r, route, node, GROUPED_X_SCALES);
        args[GROUPED_W_SCALES] = r->home[node->args[GROUPED_W_SCALES]];
    }
    Shape shape = shape_with(shape_of(b, args[GROUPED_X]), 2, last_size(node));
    if (!has_block_scales(node) && shape_of(b, args[GROUPED_W]).dims[1] == 1) { /* such as a bias for each group */
        int row = build_take(b, build_reshape(b, args[GROUPED_W], SHAPE(route->matrices, last_size(node))),
                             args[GROUPED_GROUPS], 0);
        product = build_binary(b, OP_MUL, build_cast(b, args[GROUPED_X], DT_F32), build_cast(b, row, DT_F32));
        product = build_soft_cast(b, product, node->dtype);
    } else {
        product = build_node(b, OP_GROUPED, node->dtype, shape, node->arg_count, args, &(Attrs){.soft = true});
    }
    r->tiled[index] = build_reshape(b, product, SHAPE(route->sizes.slots, last_size(node)));
    return come_home(r, route, r->tiled[index], node->shape);
}

static int grouped_outer(Router *r, const Node *node) {
    Builder *b = &r->p.b;
    const Route *route = route_for(r, node);
    int args[4];
    for (int i = 0; i < 2; i++) args[i] = operand_tiles(r, route, node, i);
    args[2] = table_part(r, route, route->sizes.groups_at, SHAPE(route->sizes.tiles, 1));
    args[3] = table_part(r, route, route->sizes.starts_at, SHAPE(route->matrices + 1));
    return build_node(b, OP_GROUPED_OUTER, node->dtype, node->shape, 4, args, &(Attrs){.soft = true});
}

/* Each matrix of a batch is a group of one tile. */
static int block_product(Router *r, const Node *node) {
    Builder *b = &r->p.b;
    int64_t batch = node->shape.dims[0];
    Scalar *numbers = arena_array(b->graph->arena, Scalar, batch); /* a table, which takes no launch to fill */
    for (int64_t i = 0; i < batch; i++) numbers[i].i = i;
    int groups = build_node(b, OP_CONSTANT, DT_I32, SHAPE(batch, 1), 0, NULL, &(Attrs){.values = numbers});
    int args[] = {r->home[node->args[0]], r->home[node->args[1]], groups, r->home[node->args[2]],
                  r->home[node->args[3]]};
    return build_node(b, OP_GROUPED, node->dtype, node->shape, 5, args, &(Attrs){.soft = true});
}

/* How many leading dims count the rows, or -1. */
static int row_dims(const Shape *shape, int64_t rows) {
    int64_t count = 1;
    int dims = 0;
    while (count < rows && dims < shape->rank) count *= shape->dims[dims++];
    return count == rows ? dims : -1;
}

/* `shape`, aligned to `rank` dims, with one of this size in place of the first `dims`. */
static Shape with_slots(Shape shape, int rank, int dims, int64_t size) {
    Shape slotted = SHAPE(size);
    for (int d = dims; d < rank; d++)
        slotted.dims[slotted.rank++] = d < rank - shape.rank ? 1 : shape.dims[d - rank + shape.rank];
    return slotted;
}

/* An operand of work on rows, as [slots or 1, ...]. NO_NODE if it would have to be sent, and is more than a number a
 * row. */
static int operand_in_slots(Router *r, const Route *route, const Node *node, int dims, int value) {
    Builder *b = &r->p.b;
    Shape own = old_node(r, value)->shape, one = with_slots(own, node->shape.rank, dims, 1);
    Shape all = shape_with(one, 0, route->sizes.slots);
    int64_t width = shape_elements(&one), rows = shape_elements(&own) / width;
    if (r->routes[value] == route && rows == route->rows) return build_reshape(b, r->tiled[value], all);
    if (rows == 1 && !(r->differs[value] & set_of_axes(route->traded))) return build_reshape(b, r->home[value], one);
    if (r->routes[value] == route || !(is_fill(r, value) || (width == 1 && rows == route->rows))) return NO_NODE;
    return build_reshape(b, on_tiles(r, route, value, width), all);
}

/* Whether it leaves the first dims alone, and if so its attributes for one dim in their place. */
static bool keeps_rows(const Node *node, int dims, Attrs *attrs) {
    *attrs = *node->attrs;
    OpClass class = op_table[node->op].class;
    if (class == CLASS_REDUCTION) {
        attrs->dims = node->attrs->dims >> dims << 1;
        return !(node->attrs->dims & ((1u << dims) - 1)) && node->arg_count == 1 && !op_table[node->op].extra_results;
    }
    if (node->op != OP_SLICE && node->op != OP_PAD && node->op != OP_CONCAT)
        return class == CLASS_ELEMENTWISE || node->op == OP_EXPAND;
    attrs->dim += 1 - dims;
    return attrs->dim > 0;
}

static void follow_onto_tiles(Router *r, int index) {
    Builder *b = &r->p.b;
    const Node *node = old_node(r, index);
    Route *route = NULL;
    for (int i = 0; i < node->arg_count && !route; i++) route = r->routes[node->args[i]];
    if (!route || !is_at_hand(b, route->table)) return;
    if (node->op == OP_RESHAPE) {
        r->routes[index] = route, r->tiled[index] = r->tiled[node->args[0]];
        return;
    }
    const Node *domain = op_table[node->op].class == CLASS_REDUCTION ? graph_arg(r->old, node, 0) : node;
    int dims = row_dims(&domain->shape, route->rows), *args = arena_array(r->p.scratch, int, node->arg_count);
    Attrs attrs;
    if (dims < 0 || domain->shape.rank == MAX_DIMS || !keeps_rows(node, dims, &attrs)) return;
    bool any = false;
    for (int i = 0; i < node->arg_count; i++) {
        if ((args[i] = operand_in_slots(r, route, domain, dims, node->args[i])) == NO_NODE) return;
        any |= shape_of(b, args[i]).dims[0] > 1;
        if (node->op == OP_CONCAT)
            args[i] = build_expand(b, args[i], shape_with(shape_of(b, args[i]), 0, route->sizes.slots));
    }
    if (!any) return;
    r->routes[index] = route;
    r->tiled[index] =
        build_node(b, node->op, node->dtype, with_slots(node->shape, node->shape.rank, dims, route->sizes.slots),
                   node->arg_count, args, &attrs);
}

/* What is the same for all of a rank's rows need not be so for those that it gets from others. */
static AxisSet *find_differing_axes(Arena *arena, const Graph *graph) {
    AxisSet *differs = arena_array(arena, AxisSet, graph->nodes.count);
    FOR_EACH (port, graph->inputs) {
        differs[port->node] = set_of_axes(port->sharding.partial);
        for (int d = 0; d < port->shape.rank; d++) differs[port->node] |= set_of_axes(port->sharding.dims[d]);
    }
    for (int i = 0; i < graph->nodes.count; i++) {
        const Node *node = graph_node(graph, i);
        for (int a = 0; a < node->arg_count; a++) differs[i] |= differs[node->args[a]];
        if (node->op == OP_ALL_GATHER || node->op == OP_ALL_REDUCE)
            differs[i] &= (AxisSet)~set_of_axes(node->attrs->group.axes);
        else if (node->op == OP_AXIS_INDEX || op_table[node->op].class == CLASS_COLLECTIVE)
            differs[i] |= node->attrs->group.axes.count ? set_of_axes(node->attrs->group.axes) : (AxisSet)~0u;
    }
    return differs;
}

static bool needs_routing(const Node *node) { return op_table[node->op].class == CLASS_GROUPED && !node->attrs->soft; }

Graph *route_rows(PassContext *context, const Graph *program) {
    bool any = false;
    FOR_EACH (node, program->nodes) any |= needs_routing(node);
    if (!any) return (Graph *)program;
    Arena scratch = {0};
    const Graph *old = simplify(context, program); /* so that equal groups are one node */
    Router r = {old, {build_begin(context->arena, old), .scratch = &scratch}, .dispatched = {.arena = &scratch}};
    r.home = arena_array(&scratch, int, old->nodes.count), r.tiled = arena_array(&scratch, int, old->nodes.count);
    r.routes = arena_array(&scratch, Route *, old->nodes.count), r.differs = find_differing_axes(&scratch, old);
    r.is_summed = arena_array(&scratch, bool, old->nodes.count), r.zero_padded.arena = &scratch;
    FOR_EACH (node, old->nodes)
        for (int i = 0; i < 2 && node->op == OP_GROUPED_OUTER; i++)
            r.is_summed[above_reshapes(&r, node->args[i])] = true;
    for (int i = 0; i < old->nodes.count; i++) {
        const Node *node = graph_node(old, i);
        r.p.b.origin = *node;
        r.home[i] = !needs_routing(node)           ? build_copy(&r.p.b, node, r.home)
                    : node->op == OP_GROUPED       ? grouped(&r, i)
                    : node->op == OP_GROUPED_OUTER ? grouped_outer(&r, node)
                                                   : block_product(&r, node);
        if (!needs_routing(node)) follow_onto_tiles(&r, i);
    }
    Graph *routed = simplify(context, build_end(&r.p.b, r.home));
    arena_free(&scratch);
    return routed;
}
