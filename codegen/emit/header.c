/* The generated header, and the signature that describes it at run time. */
#include "codegen/buckets.h"
#include "codegen/emit/emit.h"
#include "codegen/report/describe.h"
#include "codegen/report/memory.h"
#include "lib/escape.h"
#include "lib/version.h"
#include "lib/wrap.h"

const char *dtype_constant(Dtype dtype) {
    return (const char *[]){"TCC_F32", "TCC_BF16", "TCC_F16",  "TCC_F8E4M3", "TCC_F8E5M2",
                            "TCC_I32", "TCC_I64",  "TCC_BOOL", "TCC_I8",     "TCC_U8"}[dtype];
}

const char *axes_initializer(Arena *arena, const AxisList *axes) {
    if (!axes->count) return "{}";
    Text text = {.arena = arena};
    text_printf(&text, "{%d, {", axes->count);
    for (int i = 0; i < axes->count; i++) text_printf(&text, "%s%d", i ? ", " : "", axes->axes[i]);
    text_add(&text, "}}");
    return text_string(&text);
}

static void add_list(Text *out, const int64_t *values, int count) {
    text_add(out, "{");
    for (int i = 0; i < count; i++) text_printf(out, "%s%lld", i ? ", " : "", (long long)values[i]);
    text_add(out, "}, ");
}

static void mark_stages(const Plan *plan, char **stages) {
    int sizes =
        plan->buckets ? plan->buckets->interface->inputs.count : INT32_MAX; /* their input is not the caller's */
    for (int s = 0; s < plan->stage_count; s++)
        FOR_EACH (placement, plan->stages[s].buffers) {
            const Buffer *buffer = plan_buffer(plan, placement->buffer);
            if (buffer->space == SPACE_ARGUMENT && buffer->argument != sizes)
                stages[buffer->argument - (buffer->argument > sizes)][s] = '1';
        }
}

/* For each argument, a '1' for each stage that uses it. An aliased output shares its input's. */
static char **stages_of_arguments(const Plan *plan) {
    const Graph *graph = interface_of(plan);
    char **stages = arena_array(plan->arena, char *, port_count(graph));
    for (int i = 0; i < port_count(graph); i++)
        stages[i] = memset(arena_array(plan->arena, char, plan->stage_count + 1), '0', (size_t)plan->stage_count);
    mark_stages(plan, stages);
    for (int i = 0; i < bucket_count(plan); i++) mark_stages(plan->buckets->plans.items[i].plan, stages);
    for (int i = 0; i < graph->outputs.count; i++) {
        int alias = graph->outputs.items[i].alias;
        if (alias < 0) continue;
        if (!strchr(stages[alias], '1')) stages[alias][0] = '1';
        stages[graph->inputs.count + i] = stages[alias];
    }
    return stages;
}

static const char **field_names(Arena *arena, const Graph *graph) {
    Map taken = {.arena = arena};
    const char **fields = arena_array(arena, const char *, port_count(graph));
    for (int i = 0; i < port_count(graph); i++) fields[i] = unique_identifier(&taken, port_at(graph, i)->name);
    return fields;
}

/* By name, so that another argument renumbers nothing. */
static const char *position_text(Arena *arena, const char **fields, int argument) {
    return argument < 0 ? "-1" : arena_printf(arena, "TCC_ARGUMENT_OF(arguments, %s)", fields[argument]);
}

static void add_tensors(Text *out, const Plan *plan, const char **fields) {
    const Graph *graph = interface_of(plan);
    char **stages = graph->pipeline.enabled ? stages_of_arguments(plan) : NULL;
    for (int i = 0; i < port_count(graph); i++) {
        const Port *port = port_at(graph, i);
        int alias = i < graph->inputs.count ? -1 : port->alias;
        Shape local = port_local_shape(&graph->mesh, port);
        int64_t strides[MAX_FILE_DIMS];
        port_strides(&graph->mesh, alias < 0 ? port : &graph->inputs.items[alias], strides);
        Layout layout = layout_from_strides(&local, strides);
        text_printf(out, "    {%s, %s, %d, ", escape_c_string(out->arena, port->name), dtype_constant(port->dtype),
                    local.rank);
        add_list(out, port->shape.dims, local.rank);
        add_list(out, local.dims, local.rank);
        add_list(out, strides, local.rank);
        text_printf(out, "%lld, {", (long long)(layout_span(&layout) * dtype_bytes(port->dtype)));
        for (int d = 0; d < local.rank; d++)
            text_printf(out, "%s%s", d ? ", " : "", axes_initializer(out->arena, &port->sharding.dims[d]));
        text_printf(out, "}, %s, %s", axes_initializer(out->arena, &port->sharding.partial),
                    position_text(out->arena, fields, alias));
        if (stages) text_printf(out, ", \"%s\"", stages[i]);
        if (plan->buckets && staged_bytes(plan, i)) {
            text_add(out, stages ? ", {" : ", nullptr, {");
            for (int d = 0; d < local.rank; d++) text_printf(out, d ? ", %d" : "%d", plan->buckets->lengths_of[i][d]);
            text_add(out, "}");
        }
        text_add(out, "},\n");
    }
}

static void add_sizes(Text *out, const Buckets *all) {
    text_add(out, "/* name, least, most */\nconst tcc_size sizes[] = {\n");
    FOR_EACH_OF (size, all->sizing->sizes, all->sizing->count)
        text_printf(out, "    {%s, %lld, %lld},\n", escape_c_string(out->arena, size->name), LL(size->least),
                    LL(largest_size(size)));
    text_add(out, "};\n\n/* parts, terms */\nconst tcc_length lengths[] = {\n    {},\n");
    FOR_EACH (known, all->lengths) {
        Formula formula;
        fit_formula(all->sizing, &known->length, &formula);
        text_printf(out, "    {%d, {", known->parts);
        for (int term = 0; term < 1 << all->sizing->count; term++)
            text_printf(out, term ? ", %lld" : "%lld", LL(formula.terms[term]));
        text_add(out, "}},\n");
    }
    text_add(out, "};\n\n");
}

static void add_interface_tables(Text *out, const Plan *plan) {
    static const char *const balances[] = {"TCC_BALANCE_NONE", "TCC_BALANCE_HEAD_TAIL", "TCC_BALANCE_INPUT"};
    const Mesh *mesh = &plan->graph->mesh;
    const char **fields = field_names(out->arena, interface_of(plan));
    if (mesh->count) text_add(out, "const tcc_axis axes[] = {\n");
    FOR_EACH_OF (axis, mesh->axes, mesh->count)
        text_printf(out, "    {%s, %d, %s, %s},\n", escape_c_string(out->arena, axis->name), axis->size,
                    balances[axis->balance],
                    axis->balance == BALANCE_INPUT ? position_text(out->arena, fields, axis->balance_input) : "0");
    if (mesh->count) text_add(out, "};\n\n");
    if (plan->buckets) add_sizes(out, plan->buckets);
    text_add(out, "/* name, dtype, dims, shape, a rank's shape, strides and bytes, sharding, partial, alias */\n");
    text_add(out, "const tcc_tensor tensors[] = {\n");
    add_tensors(out, plan, fields);
    text_add(out, "};\n");
}

uint64_t interface_fingerprint(const Plan *plan) {
    Arena scratch = {0};
    Text text = {.arena = &scratch};
    add_interface_tables(&text, plan);
    text_printf(&text, "%d", interface_of(plan)->inputs.count);
    uint64_t hash = hash_bytes(text.data, text.length);
    arena_free(&scratch);
    return hash;
}

void emit_signature(Text *out, const Plan *plan) {
    const Graph *graph = interface_of(plan);
    text_printf(out, "typedef %s_args arguments;\n\n", graph->name);
    add_interface_tables(out, plan);
    Provision provision = whole_provision(plan);
    text_printf(out, "\nconstexpr tcc_signature signature = {\n    %lld, %lld, %lld, %lld, ", LL(provision.workspace),
                LL(provision.state), LL(provision.mapped), LL(provision.warm_up));
    text_printf(out, "\"%s\", %s_FINGERPRINT, %d, %d, %s, %d, %d, %d, tensors, %d%s};\n", graph->name, graph->name,
                mesh_ranks(&graph->mesh), graph->mesh.count, graph->mesh.count ? "axes" : "nullptr",
                graph->pipeline.enabled ? graph->pipeline.axis : -1, graph->inputs.count, graph->outputs.count,
                plan->spmd->checks.count,
                plan->buckets ? arena_printf(out->arena, ", %d, sizes, lengths", plan->buckets->sizing->count) : "");
}

static void add_field(Text *out, const char *field, const Graph *graph, int i) {
    const Port *port = port_at(graph, i);
    bool is_input = i < graph->inputs.count;
    Shape local = port_local_shape(&graph->mesh, port);
    Arena *arena = out->arena;
    text_printf(out, "    %svoid *%s; /* ", is_input ? "const " : "", field);
    if (strcmp(field, port->name) != 0) text_printf(out, "%s: ", escape_comment(arena, port->name));
    text_printf(out, "%s%s", dtype_name(port->dtype), shape_text(arena, &local));
    if (!shape_equal(&local, &port->shape))
        text_printf(out, " of %s, sharded %s", shape_text(arena, &port->shape),
                    escape_comment(arena, port_sharding_text(arena, &graph->mesh, port)));
    if (!is_input && port->alias >= 0)
        text_printf(out, "; the same pointer as %s", escape_comment(arena, graph->inputs.items[port->alias].name));
    text_add(out, " */\n");
}

static void add_size_fields(Text *out, const Sizing *sizing, const char **fields, int count) {
    Map taken = {.arena = out->arena};
    for (int i = 0; i < count; i++) unique_identifier(&taken, fields[i]);
    text_add(
        out,
        "    /* The sizes of this run. The shapes above are for the largest, and the blocks are dense at these. */\n");
    FOR_EACH_OF (size, sizing->sizes, sizing->count)
        text_printf(out, "    int64_t %s; /* from %lld to %lld */\n", unique_identifier(&taken, size->name),
                    LL(size->least), LL(largest_size(size)));
}

/* A caller that was compiled with the header of another interface then fails to link. */
static void add_symbol(Text *out, const char *name, const char *function, unsigned long long fingerprint) {
    text_printf(out, "\n    __asm__(\"%s_%s_of_header_%016llx\");\n", name, function, fingerprint);
}

void emit_declarations(Text *out, const Plan *plan) {
    const Graph *graph = interface_of(plan);
    const char *name = graph->name;
    const char **fields = field_names(out->arena, graph);
    unsigned long long fingerprint = interface_fingerprint(plan);
    text_printf(out, "#include <tcc_runtime.h>\n\n#define %s_FINGERPRINT 0x%016llxull\n\n", name, fingerprint);
    text_add(out, "#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n");
    text_add(out, "/* This rank's blocks, in device memory and 16-byte aligned: an array of pointers in the "
                  "signature's order. */\n");
    text_add(out, "typedef struct {\n");
    for (int i = 0; i < port_count(graph); i++) add_field(out, fields[i], graph, i);
    if (plan->buckets) add_size_fields(out, plan->buckets->sizing, fields, port_count(graph));
    text_printf(out, "} %s_args;\n\ntypedef struct tcc_plan %s_plan;\n\n", name, name);
    int ranks = mesh_ranks(&graph->mesh);
    if (ranks > 1)
        text_printf(
            out,
            "/* `world` has %d ranks, and all of them call create and destroy, each from a thread of its own. */\n",
            ranks);
    else
        text_add(out, "/* For one device, so `world` may be NULL. */\n");
    text_printf(out, "tcc_status %s_create(%s_plan **plan, ncclComm_t world, const tcc_options *options)", name, name);
    add_symbol(out, name, "create", fingerprint);
    text_printf(out, "tcc_status %s_run(%s_plan *plan, const %s_args *args, cudaStream_t stream)", name, name, name);
    add_symbol(out, name, "run", fingerprint);
    text_printf(out, "tcc_status %s_wait(%s_plan *plan, cudaStream_t stream, int timeout_ms);\n", name, name);
    text_printf(out, "void %s_destroy(%s_plan *plan);\nextern const tcc_signature %s_signature;\n\n", name, name, name);
    text_add(out, "#ifdef __cplusplus\n}\n#endif\n");
}

void print_header(Text *out, const Plan *plan) {
    const char *name = plan->graph->name;
    Text text = {.arena = out->arena};
    text_printf(out, "/* %s: generated by tcc. Do not edit. */\n/* It is for tcc " TCC_VERSION " and its runtime. */\n",
                name);
    text_printf(&text, "#ifndef TCC_GENERATED_%s_H\n#define TCC_GENERATED_%s_H\n\n", name, name);
    emit_declarations(&text, plan);
    text_add(&text, "\n#endif\n");
    add_wrapped_code(out, text.data, LONGEST_LINE);
}
