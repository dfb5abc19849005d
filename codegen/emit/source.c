/* The generated .cu: kernels, then tables, then the four functions of its header. */
#include "codegen/buckets.h"
#include "codegen/emit/tables.h"
#include "codegen/report/memory.h"
#include "ir/callee.h"
#include "lib/escape.h"
#include "lib/version.h"
#include "lib/wrap.h"

enum { TABLES_VERSION = 3 };

/* Every bucket's plan, or else the only one. */
#define FOR_EACH_PLAN(own, plan)                                                                                       \
    for (int at_ = 0; at_ < max64(1, bucket_count(plan)); at_++)                                                       \
        for (const Plan *own = (plan)->buckets ? (plan)->buckets->plans.items[at_].plan : (plan); own; (own) = NULL)

static void add_include(Entries *includes, Map *included, const char *header) {
    if (*map_slot_string(included, header) == MAP_ABSENT)
        vec_push(included->arena, includes, (Entry){header, arena_printf(included->arena, "#include <%s>\n", header)});
    *map_slot_string(included, header) = 1;
}

static void add_includes(Text *out, const Plan *plan) {
    Map included = {.arena = out->arena};
    Entries includes = {0};
    text_printf(out, "\n#define TCC_GENERATED_FOR_TABLES %d\n#include <tcc_kernels.cuh>\n#include <tcc_listing.h>\n",
                TABLES_VERSION);
    FOR_EACH_PLAN(own, plan) {
        FOR_EACH (kernel, own->kernels)
            if (kernel->header) add_include(&includes, &included, kernel->header);
        FOR_EACH (step, own->steps)
            if (has_portable_matmul(*step)) add_include(&includes, &included, "tcc_matmul.cuh");
    }
    add_sorted(out, &includes);
    text_add(out, "\n");
}

static void add_callees(Text *out, const Plan *plan) {
    Map declared = {.arena = out->arena};
    FOR_EACH (node, plan->graph->nodes)
        if (node->op == OP_CALL && ++*map_slot_string(&declared, node->attrs->callee->symbol) == MAP_ABSENT + 1)
            text_printf(out, "extern \"C\" int " CALLEE_PREFIX "%s(const tcc_call *)\n    __asm__(\"%s\");\n\n",
                        node->attrs->callee->symbol, node->attrs->callee->symbol);
}

static int least_arch(const Plan *plan) {
    int arch = 80;
    FOR_EACH (step, plan->steps)
        FOR_EACH (matmul, (*step)->matmuls)
            if (!(*matmul)->grouping && dtype_is_fp8(plan_node(plan, (*matmul)->holders[MM_A])->dtype))
                arch = (int)max64(arch, (*matmul)->row_scales ? 90 : 89);
    return arch;
}

static uint64_t add_buckets(Text *out, const Buckets *all) {
    Arena *arena = out->arena;
    SharedKernels shared = {.homes = {.arena = arena}};
    Text list = {.arena = arena};
    uint64_t fingerprint = 0;
    FOR_EACH (each, all->plans) {
        Text name = {.arena = arena}, sizes = name;
        for (int s = 0; s < all->sizing->count; s++) {
            text_printf(&name, "%s_%lld", s ? "" : "up_to", LL(each->bucket.most[s]));
            text_printf(&sizes, s ? ", %lld" : "%lld", LL(each->bucket.most[s]));
        }
        text_printf(out, "namespace %s {\n\n", name.data);
        vec_push(arena, &shared.spaces, name.data);
        fingerprint = fingerprint * 0x100000001b3u + emit_stages(out, each->plan, &shared);
        text_add(out, "const int64_t padded[] = {0");
        FOR_EACH (known, all->lengths)
            text_printf(out, ", %lld", LL(padded_length(all->sizing, &each->bucket, &known->length, known->parts)));
        text_printf(out, "};\n\n} // namespace %s\n\n", name.data);
        Provision own = plan_provision(each->plan);
        text_printf(&list, "    {{%s}, %s::padded, %lld, %lld, %s::stages},\n", sizes.data, name.data,
                    LL(own.workspace), LL(own.state), name.data);
    }
    text_printf(out,
                "/* sizes, padded lengths, bytes of workspace and of state, stages */\nconst tcc_bucket buckets[] = "
                "{\n%s};\n\n",
                list.data);
    return fingerprint;
}

static void add_program(Text *out, const Plan *plan, uint64_t fingerprint) {
    int arch = 0;
    FOR_EACH_PLAN(own, plan) arch = (int)max64(arch, least_arch(own));
    bool has_checks = plan->spmd->checks.count;
    if (has_checks) text_add(out, "\nconst char *const checks[] = {\n");
    FOR_EACH (check, plan->spmd->checks) text_printf(out, "    %s,\n", escape_c_string(out->arena, check->message));
    if (has_checks) text_add(out, "};\n");
    text_printf(out,
                "\nconstexpr tcc_program program = {TCC_TABLES_VERSION, 0x%016llxull, &signature, %d, %d, nullptr, %d, "
                "%s, %s};\n",
                (unsigned long long)fingerprint, arch, plan->stage_count,
                plan->options.multimem && plan->target->multimem, has_checks ? "checks" : "nullptr",
                plan->buckets ? arena_printf(out->arena, "nullptr, %d, buckets", bucket_count(plan)) : "stages");
}

/* `@` stands for the graph's name. The functions use nothing that is exported, since a graph of the same name that the
 * process has loaded could take its place. The header gives create and run symbols of its own. */
static const char exports[] =
    "extern \"C\" const tcc_signature @_signature = signature;\n"
    "extern \"C\" __attribute__((visibility(\"hidden\"))) const tcc_program @_program = program;\n\n"
    "tcc_status @_create(@_plan **plan, ncclComm_t world, const tcc_options *options) {\n"
    "    return tcc_plan_create(plan, &program, world, options);\n}\n\n"
    "tcc_status @_run(@_plan *plan, const @_args *args, cudaStream_t stream) {\n"
    "    return tcc_plan_run_as(plan, &program, (const void *const *)args, stream);\n}\n\n"
    "tcc_status @_wait(@_plan *plan, cudaStream_t stream, int timeout_ms) {\n"
    "    return tcc_plan_wait(plan, stream, timeout_ms);\n}\n\n"
    "void @_destroy(@_plan *plan) { tcc_plan_destroy(plan); }\n\n"
    "/* For callers that have no header, and look the functions up by name. */\n"
    "tcc_status @_create_by_name(@_plan **, ncclComm_t, const tcc_options *) __asm__(\"@_create\");\n"
    "tcc_status @_create_by_name(@_plan **plan, ncclComm_t world, const tcc_options *options) {\n"
    "    return tcc_plan_create(plan, &program, world, options);\n}\n\n"
    "tcc_status @_run_by_name(@_plan *, const void *const *, cudaStream_t) __asm__(\"@_run\");\n"
    "tcc_status @_run_by_name(@_plan *plan, const void *const *args, cudaStream_t stream) {\n"
    "    return tcc_plan_run_as(plan, &program, args, stream);\n}\n";

static void add_exports(Text *out, const char *name) {
    for (const char *at = exports; *at; at++) text_append(out, *at == '@' ? name : at, *at == '@' ? strlen(name) : 1);
}

static void add_source(Text *out, const Plan *plan, const char *header_name, bool for_driver) {
    const char *name = plan->graph->name;
    int ranks = mesh_ranks(&plan->graph->mesh);
    text_printf(out, "/* %s, for %d %s GPU%s: generated by tcc " TCC_VERSION ". Do not edit. */\n", name, ranks,
                escape_comment(out->arena, plan->target->name), ranks > 1 ? "s" : "");
    if (header_name)
        text_printf(out, "#include \"%s\"\n", header_name);
    else
        emit_declarations(out, plan);
    add_includes(out, plan);
    text_printf(
        out, "static_assert(%s_FINGERPRINT == 0x%016llxull, \"the header is from another version of the graph\");\n\n",
        name, (unsigned long long)interface_fingerprint(plan));
    add_callees(out, plan);
    text_add(out, "namespace {\n\n");
    uint64_t fingerprint = plan->buckets ? add_buckets(out, plan->buckets) : emit_stages(out, plan, NULL);
    emit_signature(out, plan);
    add_program(out, plan, fingerprint);
    text_add(out, "\n} // namespace\n\n");
    for_driver ? text_printf(out, "extern \"C\" const tcc_program %s_program = program;\n", name)
               : add_exports(out, name);
}

void print_cuda(Text *out, const Plan *plan, const char *header_name) {
    Arena scratch = {0};
    Text text = {.arena = &scratch};
    add_source(&text, plan, header_name, false);
    add_wrapped_code(out, text.data, LONGEST_LINE);
    arena_free(&scratch);
}

void print_cuda_for_driver(Text *out, const Plan *plan) { add_source(out, plan, NULL, true); }
