/* One node: its op, its operands, and the keys that any node may carry. */
#include "ir/build.h"
#include "ir/format/reader.h"

static const char internal_prefix[] = "internal.";
enum { PREFIX_LENGTH = sizeof internal_prefix - 1 };

static bool is_internal(const char *name) { return !strncmp(name, internal_prefix, PREFIX_LENGTH); }

static bool read_op(Reader *reader, const Doc *doc, Op *op) {
    if (!expect(reader, doc, DOC_STRING, "an op")) return false;
    const char *bare = is_internal(doc->text) ? doc->text + PREFIX_LENGTH : doc->text;
    for (*op = OP_CONSTANT; *op < OP_COUNT; ++*op) {
        const char *name = op_table[*op].name;
        if (op_table[*op].class == CLASS_PIPELINE || (strcmp(name, doc->text) != 0 && strcmp(name, bare) != 0))
            continue;
        bool per_rank = is_internal(doc->text) || op_table[*op].takes & ATTR(AXES);
        return !per_rank || reader->graph->manual || FAIL(doc, "%s needs 'mode: manual'", doc->text);
    }
    Suggestion near = {.arena = reader->scratch, .word = doc->text};
    for (Op other = 0; other < OP_COUNT; other++)
        if (!is_internal(op_table[other].name)) suggest(&near, op_table[other].name);
    return FAIL(doc, "unknown op '%.255s'%s", doc->text, suggestion_text(&near));
}

static bool check_node_keys(Reader *reader, const Doc *doc, const OpInfo *info, bool internal) {
    const char *keys[ATTR_COUNT + 9] = {"name", "op", "args", "sharding", "recompute", "phase", "stage"};
    int count = 7;
    if (internal) keys[count++] = "instance";
    for (int a = 0; a < (internal ? ATTR_COUNT : FIRST_INTERNAL_ATTR); a++)
        if ((info->needs | info->takes) >> a & 1) keys[count++] = attribute_names[a];
    if (!check_keys(reader, doc, keys, info->name)) return false;
    for (int a = 0; info->needs >> a; a++)
        if (info->needs >> a & 1 && !require(reader, doc, attribute_names[a], info->name)) return false;
    return true;
}

static bool read_schedule(Reader *reader, const Doc *doc, Node *node) {
    static const char *const phases[] = {"forward", "backward", NULL};
    const Graph *graph = reader->graph;
    const Doc *phase = doc_get(doc, "phase"), *stage = doc_get(doc, "stage"), *instance = doc_get(doc, "instance");
    /* With one stage or no pipeline, stages mean nothing, and the same file still compiles. */
    int stages = graph->pipeline.enabled ? graph->mesh.axes[graph->pipeline.axis].size : 1;
    int64_t number = 0;
    if (stage && !read_bounded(reader, stage, "the stage", 0, stages > 1 ? stages - 1 : MAX_RANKS, &number))
        return false;
    if (stage && stages > 1) reader->stage = (int)number;
    node->stage = reader->stage;
    if (instance && !read_bounded(reader, instance, "the instance", 0, INT32_MAX / 2, &number)) return false;
    if (instance) node->instance = (int)number;
    int which = phase ? read_choice(reader, phase, phases, "'phase'") : 0;
    if (phase) node->backward = which == 1;
    return which >= 0 && read_bool(reader, doc_get(doc, "recompute"), "'recompute'", &node->recompute);
}

/* A node that helps `user`, and goes wherever that goes. */
static Node helper(const Node *user, Op op, Dtype dtype) {
    return (Node){.op = op,
                  .dtype = dtype,
                  .name = user->name,
                  .pos = user->pos,
                  .stage = user->stage,
                  .recompute = user->recompute,
                  .backward = user->backward};
}

static int add_varying(Reader *reader, const Doc *doc, const Node *user, Dtype dtype) {
    Builder b = {reader->graph, *user};
    int number = add_varying_float(reader, doc, user);
    if (number == BROKEN) return BROKEN;
    return (op_table[user->op].class == CLASS_ELEMENTWISE ? build_soft_cast : build_cast)(&b, number, dtype);
}

static int add_number(Reader *reader, const Doc *doc, const Node *user, Dtype dtype) {
    if (dtype_is_float(dtype) && is_varying_number(reader, doc)) return add_varying(reader, doc, user, dtype);
    Attrs *attrs = arena_new(reader->graph->arena, Attrs);
    if (!read_scalar(reader, doc, dtype, &attrs->value)) return BROKEN;
    attrs->literal = op_table[user->op].class == CLASS_ELEMENTWISE;
    if (dtype_is_float(dtype))
        attrs->value.f = dtype_round(attrs->literal && dtype_is_half(dtype) ? DT_F32 : dtype, attrs->value.f);
    Node number = helper(user, OP_CONSTANT, dtype);
    number.attrs = attrs;
    return graph_add(reader->graph, number);
}

static int add_node(Reader *reader, const Doc *doc, const Node *owner);

static bool is_number(Reader *reader, const Doc *arg) {
    if (arg->kind != DOC_STRING) return arg->kind == DOC_BOOL || arg->kind == DOC_INTEGER || arg->kind == DOC_FLOAT;
    return map_get_string(&reader->values, arg->text) == MAP_ABSENT &&
           (map_get_string(&reader->size_names, arg->text) != MAP_ABSENT || as_number(reader, arg, &(Doc){0}));
}

static bool read_operands(Reader *reader, const Doc *doc, Node *node, int *args) {
    bool valid = true;
    Dtype shared = DT_COUNT;
    for (int i = 0; i < node->arg_count; i++) {
        const Doc *arg = &doc->items[i];
        args[i] = NO_NODE;
        if (is_number(reader, arg)) continue;
        valid &= (args[i] = arg->kind == DOC_MAP ? add_node(reader, arg, node) : find_value(reader, arg)) != BROKEN;
        if (valid && shared == DT_COUNT && operand_role(node->op, i) == 'v')
            shared = graph_node(reader->graph, args[i])->dtype;
    }
    for (int i = 0; i < node->arg_count && valid; i++) {
        if (args[i] != NO_NODE) continue;
        char role = operand_role(node->op, i);
        Dtype dtype = role == 'v'                  ? shared
                      : role == 'i'                ? DT_I64
                      : role == 'b' || role == 'm' ? DT_BOOL
                      : role == 'f'                ? DT_F32
                                                   : DT_COUNT;
        if (dtype == DT_COUNT)
            return FAIL(&doc->items[i], "this number has no operand to take its dtype from; make it a constant");
        valid = (args[i] = add_number(reader, &doc->items[i], node, dtype)) != BROKEN;
    }
    return valid;
}

static void make_logical(const Graph *graph, Node *node) {
    static const Op pairs[][2] = {
        {OP_BITWISE_AND, OP_AND}, {OP_BITWISE_OR, OP_OR}, {OP_BITWISE_XOR, OP_NE}, {OP_BITWISE_NOT, OP_NOT}};
    for (int i = 0; i < COUNT(pairs); i++)
        if (node->op == pairs[i][0] && graph_arg(graph, node, 0)->dtype == DT_BOOL) node->op = pairs[i][1];
}

/* Leaves an operand that does not broadcast to `shape` as it is, for the type rule to report. */
static int expanded(Reader *reader, const Node *user, int operand, const Shape *shape) {
    Node expand = helper(user, OP_EXPAND, DT_F32);
    expand.shape = *shape;
    expand.args = &operand, expand.arg_count = 1;
    if (shape_equal(&graph_node(reader->graph, operand)->shape, shape) || infer_type(reader->graph, &expand))
        return operand;
    return graph_add(reader->graph, expand);
}

/* Some ops broadcast operands in a file, and take equal shapes in the IR. */
static bool match_shapes(Reader *reader, const Doc *list, Node *node, int *args) {
    const Graph *graph = reader->graph;
    if (node->op == OP_GATHER || node->op == OP_SCATTER || node->op == OP_SCATTER_ADD) {
        Shape x = graph_node(graph, args[0])->shape, indices = graph_node(graph, args[1])->shape;
        for (int d = 0; d < x.rank && x.rank == indices.rank; d++)
            if (d != node->attrs->dim) x.dims[d] = indices.dims[d] = max64(x.dims[d], indices.dims[d]);
        if (!check_elements(reader, node->pos, &x, MAX_DIMS) || !check_elements(reader, node->pos, &indices, MAX_DIMS))
            return false;
        if (node->op == OP_GATHER) args[0] = expanded(reader, node, args[0], &x);
        args[1] = expanded(reader, node, args[1], &indices);
        if (node->op != OP_GATHER) args[2] = expanded(reader, node, args[2], &indices);
    } else if ((node->op == OP_GRAD || node->op == OP_INDEX_ADD) && node->arg_count == 3 &&
               is_number(reader, &list->items[2])) {
        Node like = {.op = node->op == OP_GRAD ? OP_STOP_GRADIENT : OP_TAKE, .args = args, .attrs = node->attrs};
        like.arg_count = node->op == OP_GRAD ? 1 : 2;
        if (infer_type(graph, &like)) return true;
        if (!check_elements(reader, node->pos, &like.shape, MAX_DIMS)) return false;
        args[2] = expanded(reader, node, args[2], &like.shape);
    }
    return true;
}

/* A constant whose lists are smaller than its `shape` becomes their expansion, and so does a float that varies. */
static bool expand_constant(Reader *reader, const Doc *doc, int max_rank, Node *node, int *args) {
    if (node->op != OP_CONSTANT) return true;
    Shape shape = node->shape;
    if (dtype_is_float(node->dtype) && is_varying_number(reader, doc_get(doc, "value"))) {
        if ((args[0] = add_varying(reader, doc_get(doc, "value"), node, node->dtype)) == BROKEN) return false;
    } else {
        if (!node->attrs->values || !doc_get(doc, "shape")) return true;
        if (!read_shape(reader, doc_get(doc, "shape"), max_rank, NULL, &shape)) return false;
        if (shape_equal(&shape, &node->shape)) return true;
        args[0] = graph_add(reader->graph, *node);
    }
    node->op = OP_EXPAND, node->attrs = NULL, node->arg_count = 1, node->shape = shape;
    return true;
}

static void call_again(const Graph *graph, Node *node, Attrs *attrs) {
    const Node *call = graph_arg(graph, node, 0);
    if (call->op != OP_CALL) return;
    node->op = OP_CALL, node->args = call->args, node->arg_count = call->arg_count;
    attrs->callee = call->attrs->callee;
}

static bool check_type(Reader *reader, const Doc *list, bool internal, Node *node) {
    const Graph *graph = reader->graph;
    const char *wrong = infer_type(graph, node);
    if (!wrong && !internal && op_table[node->op].class == CLASS_REDUCTION && node->arg_count > 1)
        wrong = arena_printf(reader->scratch, "%s takes 1 operand, not %d", op_table[node->op].name, node->arg_count);
    if (!wrong && !internal && node->op == OP_WHERE && dtype_is_fp8(node->dtype))
        wrong = "where cannot take fp8; cast it";
    if (!wrong) return true;
    error_at(reader->diag, list ? list->pos : node->pos, "%s", wrong);
    for (int i = 0, notes = 0; i < node->arg_count && notes < 4; i++) {
        const Node *arg = graph_arg(graph, node, i);
        bool repeated = i && node->args[i] == node->args[i - 1];
        if (arg->name == node->name || repeated || !strstr(wrong, arena_printf(reader->scratch, "'%s'", arg->name)))
            continue;
        note_at(reader->diag, arg->pos, "'%s' comes from here", arg->name);
        notes++;
    }
    return false;
}

static bool read_constraint(Reader *reader, const Doc *doc, Node *node) {
    const Doc *given = doc_get(doc, "sharding");
    if (!given) return true;
    if (reader->graph->manual)
        return FAIL(given, "a node cannot have a sharding in manual mode, where it is one rank's value");
    DeclaredSharding sharding = {0};
    if (!read_sharding(reader, doc, node->shape.rank, &sharding) || !check_balance(reader, &sharding, &node->shape))
        return false;
    if (!sharding.is_auto) node->sharding = arena_copy(reader->graph->arena, &sharding, sizeof sharding);
    return true;
}

static bool has_its_operands(const Node *node) {
    int least = (int)strspn(op_table[node->op].operands, "vibfqx");
    return node->arg_count >= least && (!node->arg_count || operand_role(node->op, node->arg_count - 1));
}

/* A nested node has its owner's name. */
static int add_node(Reader *reader, const Doc *doc, const Node *owner) {
    static const char *const basic_keys[] = {"name", "op", "args", NULL};
    const Doc *op = doc_get(doc, "op"), *list = doc_get(doc, "args");
    Node node = owner ? helper(owner, OP_INPUT, DT_F32) : (Node){0};
    node.pos = doc->pos;
    if (!op && doc->count <= 3 && !check_keys(reader, doc, basic_keys, "a node")) return BROKEN;
    if (!require(reader, doc, "op", "a node") || !read_op(reader, op, &node.op)) return BROKEN;
    const OpInfo *info = &op_table[node.op];
    bool internal = is_internal(op->text);
    bool clashed = reader->saw_internal && reader->saw_grad;
    reader->saw_internal |= internal, reader->saw_grad |= node.op == OP_GRAD;
    if (!clashed && reader->saw_internal && reader->saw_grad)
        FAIL(op, "a graph with internal ops cannot have gradients");
    if (!check_node_keys(reader, doc, info, internal) ||
        (!owner && !(node.name = read_name(reader, require(reader, doc, "name", "a node")))) ||
        !read_schedule(reader, doc, &node) || (list && !expect(reader, list, DOC_LIST, "'args'")))
        return BROKEN;

    int few[8], max_rank = internal ? MAX_DIMS : MAX_FILE_DIMS;
    node.arg_count = list ? list->count : 0;
    int *args = node.arg_count <= COUNT(few) ? few : arena_array(reader->scratch, int, node.arg_count);
    node.args = args;
    if (!has_its_operands(&node)) {
        error_at(reader->diag, (list ? list : doc)->pos, "%s", infer_type(reader->graph, &node));
        return BROKEN;
    }
    Attrs *attrs = info->needs | info->takes ? arena_new(reader->graph->arena, Attrs) : NULL;
    node.attrs = attrs;
    if (!read_operands(reader, list, &node, args)) return BROKEN;
    make_logical(reader->graph, &node);
    if (!read_attributes(reader, doc, max_rank, &node, attrs)) return BROKEN;
    if (node.op == OP_CALL_RESULT) call_again(reader->graph, &node, attrs);
    if (!match_shapes(reader, list, &node, args) || !expand_constant(reader, doc, max_rank, &node, args) ||
        !check_type(reader, list, internal, &node) || !check_elements(reader, node.pos, &node.shape, max_rank) ||
        (node.op == OP_CALL && !check_call_sizes(reader, &node)))
        return BROKEN;
    read_constraint(reader, doc, &node); /* the type is sound either way */
    return graph_add(reader->graph, node);
}

void read_node(Reader *reader, const Doc *doc) {
    if (expect(reader, doc, DOC_MAP, "a node")) define_value(reader, doc_get(doc, "name"), add_node(reader, doc, NULL));
}
