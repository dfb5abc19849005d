/* Collective matmuls in every strategy: the values, the report's steps, and what the twin saw run. */
#include "codegen/testing/tool.h"
#include "lib/test.h"

static Arena arena;
#define FORMAT(...) arena_printf(&arena, __VA_ARGS__)

static const char *const strategies[] = {"none", "ring", "peer", "kernel"};
enum { NONE, RING, PEER, KERNEL };

/* Each case has one collective, and a matmul `y#` that is to hide it. */
typedef struct {
    Batch batch;
    Vec(const char *) collectives;
    int best; /* the strategy that runs when `kernel` is asked for */
} Table;

static Table table_of(const char *header, int best) {
    return (Table){{.arena = &arena, .header = header}, .best = best};
}
#define CASE(table, collective, ...)                                                                                   \
    do {                                                                                                               \
        add_case(&(table)->batch, __VA_ARGS__);                                                                        \
        vec_push(&arena, &(table)->collectives, collective);                                                           \
    } while (0)

static void check_steps(const Table *table, const Doc *report, int strategy) {
    for (int i = 0; i < table->batch.cases; i++) {
        const Doc *step = matmul_step(report, FORMAT("y_%d", i));
        bool hides = step_has(step, "kind", "collective_matmul") && step_has(step, "strategy", strategies[strategy]) &&
                     step_has(step, "collective", table->collectives.items[i]);
        if (!CHECK(strategy == NONE ? step_has(step, "kind", "matmul") : hides))
            fprintf(stderr, "  y_%d, with %s: %s\n", i, strategies[strategy], field(step, "why")->text);
    }
    CHECK_EQ(count_steps(report, "kind", "collective_matmul"), strategy == NONE ? 0 : table->batch.cases);
    if (strategy != NONE) CHECK_EQ(count_steps(report, "kind", "collective"), 0);
}

static bool ran_as(const Doc *report, int strategy) {
    int64_t by_nccl = figure(report, "measured.nccl_bytes_sent"), calls = figure(report, "measured.matmul_calls");
    bool holds = CHECK_EQ(by_nccl, strategy <= RING ? figure(report, "measured.bytes_sent") : 0);
    if (strategy == KERNEL) return CHECK_EQ(calls, 0) && holds;
    return CHECK(strategy == NONE || calls > figure(report, "totals.matmuls")) && holds;
}

static void run_table(const Table *table, int cases, const char *flags) {
    CHECK_EQ(table->batch.cases, cases);
    for (int asked = NONE; asked <= KERNEL; asked++) {
        int before = test_failed_checks, strategy = (int)min64(asked, table->best);
        const char *command = strategy == asked ? "check --runs 2" : "compile"; /* or it has just been run */
        const Doc *report =
            report_of(&arena, batch_text(&table->batch), "%s %s --overlap %s", command, flags, strategies[asked]);
        check_steps(table, report, strategy);
        if (strategy == asked) ran_as(report, strategy);
        if (strategy != asked) CHECK_CONTAINS(field(matmul_step(report, "y_0"), "why")->text, "handed on");
        if (test_failed_checks > before) fprintf(stderr, "  that was %s with %s\n", flags, strategies[asked]);
    }
}

static const char *cut_along(int rank, int dim) {
    return FORMAT("[%s%s, %s]",
                  rank < 3 ? ""
                  : dim    ? "null, "
                           : "tp, ",
                  dim == rank - 2 ? "tp" : "null", dim == rank - 1 ? "tp" : "null");
}

/* A chunk of M is no multiple of a tile, and one of N is less than a tile. */
#define MANUAL "mode: manual\ndims: {B: 2*tp, M: 40*tp, K: 16*tp, N: 8*tp}\nmesh: [{name: tp, size: 4}]"

static void add_gather(Table *table, int rank, int dim, bool left, const char *layout) {
    CASE(table, "all_gather",
         "in: x#, dtype: bf16, shape: [%s%s], sharding: %s\n"
         "in: w#, dtype: bf16, shape: %s, layout: %s\n"
         "node: g#, op: all_gather, args: [x#], axes: [tp], dim: %d\n"
         "node: y#, op: matmul, args: %s\n"
         "out: y#, sharding: %s",
         rank == 3 ? "B, " : "", left ? "M, K" : "K, M", cut_along(rank, dim),
         left ? "[K, N], sharding: [null, tp]" : "[N*tp, K], sharding: [tp, null]", layout, dim,
         left ? "[g#, w#]" : "[w#, g#]", cut_along(rank, rank - 2 + left));
}

static void add_scatter(Table *table, int rank, int dim, const char *reduce, const char *layout) {
    CASE(table, "reduce_scatter",
         "in: x#, dtype: bf16, shape: [%sM, K], sharding: %s\n"
         "in: w#, dtype: bf16, shape: [K, N], sharding: [tp, null], layout: %s\n"
         "node: y#, op: matmul, args: [x#, w#]\n"
         "node: s#, op: reduce_scatter, args: [y#], axes: [tp], dim: %d, reduce: %s\n"
         "out: s#, sharding: %s",
         rank == 3 ? "B, " : "", cut_along(rank, rank - 1), layout, dim, reduce, cut_along(rank, dim));
}

static void every_dim_of_either_operand(void) {
    Table free = table_of(MANUAL, KERNEL), contracted = table_of(MANUAL, PEER);
    for (int rank = 2; rank <= 3; rank++)
        for (int dim = 0; dim < rank; dim++)
            for (int left = 0; left < 2; left++) {
                const char *layout = (dim + left) % 2 ? "[1, 0]" : "[0, 1]";
                add_gather(dim == rank - 2 + left ? &contracted : &free, rank, dim, left, layout);
                add_scatter(&free, rank, dim, left ? "sum" : "mean", layout);
            }
    run_table(&free, 16, "--mesh tp=3");
    run_table(&contracted, 4, "--mesh tp=3");
    if (!is_soak()) return;
    run_table(&free, 16, "--target tiny");
    run_table(&contracted, 4, "--target tiny");
}

#define GLOBAL "dims: {B: 2, S: 24*tp, D: 64, F: 64*tp}\nmesh: [{name: dp, size: 1}, {name: tp, size: 4}]"
#define ROWS "in: x#, dtype: bf16, shape: [B, S, D], sharding: [dp, tp, null]\n"
#define UP "in: w#, dtype: bf16, shape: [F, D], sharding: [tp, null]\n"
#define HIDDEN                                                                                                         \
    "in: x#, dtype: bf16, shape: [B, S, F], sharding: [dp, null, tp]\n"                                                \
    "in: w#, dtype: bf16, shape: [D, F], sharding: [null, tp]\n"
#define BY_COLUMNS ", sharding: [dp, null, tp]\n"
#define BY_ROWS ", sharding: [dp, tp, null]\n"

static Table spellings(void) {
    Table table = table_of(GLOBAL, KERNEL);
    CASE(&table, "all_gather", ROWS UP "node: y#, op: linear, args: [x#, w#]\nout: y#" BY_COLUMNS);
    CASE(&table, "all_gather", ROWS UP "node: y#, op: einsum, args: [w#, x#], spec: 'fd,bsd->bsf'\nout: y#" BY_COLUMNS);
    CASE(&table, "all_gather",
         ROWS UP "in: b#, dtype: bf16, shape: [F], sharding: [tp]\n"
                 "node: y#, op: linear, args: [x#, w#, b#]\nout: y#" BY_COLUMNS);
    CASE(&table, "all_gather",
         ROWS UP "node: flat#, op: reshape, args: [x#], shape: [B*S, D]\n"
                 "node: y#, op: linear, args: [flat#, w#]\nnode: z#, op: reshape, args: [y#], shape: [B, S, F]\n"
                 "out: y#, sharding: [dp, tp]\nout: z#" BY_COLUMNS);
    CASE(&table, "all_gather",
         ROWS UP "in: v#, dtype: bf16, shape: [D, 2*F], sharding: [null, tp]\n"
                 "node: y#, op: linear, args: [x#, w#]\nnode: z#, op: matmul, args: [x#, v#]\nout: y#" BY_COLUMNS
                 "out: z#" BY_COLUMNS);
    CASE(&table, "all_gather",
         ROWS UP "node: y#, op: linear, args: [x#, w#]\n"
                 "out: y#" BY_COLUMNS "out: whole#, value: x#, sharding: [dp, null, null]");
    CASE(&table, "reduce_scatter", HIDDEN "node: y#, op: linear, args: [x#, w#]\nout: y#" BY_ROWS);
    CASE(&table, "reduce_scatter",
         HIDDEN "in: b#, dtype: bf16, shape: [D]\nnode: y#, op: linear, args: [x#, w#]\n"
                "node: z#, op: add, args: [y#, b#]\nnode: n#, op: rms_norm, args: [z#]\nout: n#" BY_ROWS);
    CASE(&table, "reduce_scatter",
         HIDDEN "node: flat#, op: reshape, args: [x#], shape: [B*S, F]\n"
                "node: y#, op: linear, args: [flat#, w#]\nnode: z#, op: reshape, args: [y#], shape: [B, S, D]\nout: "
                "z#" BY_ROWS);
    return table;
}

static void every_spelling(void) {
    Table table = spellings();
    run_table(&table, 9, "--target tiny");
    CHECK_EQ(
        figure(report_of(&arena, batch_text(&table.batch), "compile --target tiny --overlap ring"), "totals.matmuls"),
        10);
}

static void uneven_blocks_on_a_sub_mesh(void) {
    Table table = spellings();
    run_table(&table, 9, "--target tiny --mesh dp=2 --mesh tp=3 -D S=70");
    if (is_soak()) run_table(&table, 9, "--target tiny --mesh dp=2 --mesh tp=3 -D S=70 -D B=4");
}

#define SCALED                                                                                                         \
    "in: sx#, dtype: f32, x-range: [0.5, 2], shape: %s\nin: sw#, dtype: f32, x-range: [0.5, 2], shape: %s\n"           \
    "node: y#, op: scaled_matmul, args: [x#, w#, sx#, sw#]\n"

static void fp8_with_both_kinds_of_scales(void) {
    Table table = table_of(GLOBAL, PEER);
    for (int by_row = 0; by_row < 2; by_row++) {
        CASE(&table, "all_gather",
             "in: x#, dtype: f8e4m3, shape: [B, S, D]" BY_ROWS
             "in: w#, dtype: f8e4m3, shape: [D, F], sharding: [null, tp], layout: [1, 0]\n" SCALED "out: y#" BY_COLUMNS,
             by_row ? "[B, S, 1], sharding: [dp, tp, null]" : "[]", by_row ? "[1, F], sharding: [null, tp]" : "[]");
        CASE(&table, "reduce_scatter",
             "in: x#, dtype: f8e5m2, shape: [B, S, F]" BY_COLUMNS
             "in: w#, dtype: f8e4m3, shape: [F, D], sharding: [tp, null], layout: [1, 0]\n" SCALED "out: y#" BY_ROWS,
             by_row ? "[B, S, 1], sharding: [dp, null, null]" : "[]", by_row ? "[1, D]" : "[]");
    }
    run_table(&table, 4, "--target tiny");
    run_table(&table, 4, "--target tiny --mesh tp=3 -D S=70");
}

/* Each of these was once wrong. */
static void what_must_not_be_cut_into_slots(void) {
    Batch batch = {.arena = &arena, .header = "mode: manual\nmesh: [{name: tp, size: 3}]"};
    add_case(&batch,
             "in: x#, dtype: bf16, shape: [48, 48], sharding: [null, tp]\nin: w#, dtype: bf16, shape: [48, 48]\n"
             "node: g#, op: all_gather, args: [x#], axes: [tp], dim: 1\nnode: y#, op: matmul, args: [g#, w#]\nout: y#");
    add_case(
        &batch,
        "in: x#, dtype: f32, shape: [12, 8], sharding: [tp, null]\n"
        "in: w#, dtype: f32, shape: [8, 8], x-values: [1, 2, 3, 4, 5, 6, 7, .inf]\n"
        "node: g#, op: all_gather, args: [x#], axes: [tp], dim: 0\nnode: s#, op: slice, args: [g#], dim: 0, stop: 4\n"
        "node: y#, op: matmul, args: [s#, w#]\nnode: p#, op: pad, args: [y#], dim: 0, after: 8\n"
        "node: z#, op: reduce_scatter, args: [p#], axes: [tp], dim: 0\nout: z#, sharding: [tp, null]");
    add_case(&batch, "in: x#, dtype: bf16, shape: [96, 200], strides: [1, 0]\nin: w#, dtype: bf16, shape: [16, 96]\n"
                     "node: y#, op: einsum, args: [x#, w#], spec: 'ab,za->z'\nout: y#");
    const Doc *report = report_of(&arena, batch_text(&batch), "check --target tiny --overlap ring");
    CHECK_EQ(count_steps(report, "kind", "collective_matmul"), 0);
    CHECK(figure(report, "measured.matmul_calls") <= 10);
}

/* With slow links and two ranks, a slot goes in several pieces. */
static void slots_in_pieces(void) {
    const char *target = save_text(&arena, "slow.yaml", "{base: tiny, name: slow, link_gb_per_s: 1, copy_gb_per_s: 1}");
    Table table = spellings();
    for (int strategy = RING; strategy <= PEER; strategy++) {
        const Doc *report = report_of(&arena, batch_text(&table.batch),
                                      "check --runs 2 --hold-back 1 --target %s --mesh tp=2 -D S=64 --overlap %s",
                                      target, strategies[strategy]);
        check_steps(&table, report, strategy);
        CHECK(figure(report, "measured.matmul_calls") > 3 * figure(report, "totals.matmuls"));
    }
}

static void the_workloads_in_every_strategy(void) {
    static const char *const names[] = {"llama_mlp", "gpt3_mlp", "fp8_mlp", "decode_mlp", "llama_block"};
    /* Three ranks keep their uneven rows, but our matmul wants columns of 16 bytes. */
    static const char *const for_three[] = {"", "-D D=96", "-D F=384", "", "-D H=24 -D G=6"};
    static const int meshes[] = {2, 3, 4, 8};
    for (int w = 0; w < COUNT(names); w++)
        for (int m = 0; m < COUNT(meshes); m++)
            for (int asked = NONE; asked <= KERNEL; asked++) {
                bool decodes = !strcmp(names[w], "decode_mlp"), is_fp8 = !strcmp(names[w], "fp8_mlp");
                if ((decodes && asked == RING) || (is_fp8 && asked == KERNEL)) continue;
                Arena scratch = {0};
                const Doc *report =
                    report_of(&scratch, names[w],
                              "check --small --mesh tp=%d --overlap %s --seeds 20 --runs 3 --hold-back %d %s %s",
                              meshes[m], strategies[asked], (m + asked) % meshes[m], meshes[m] == 3 ? for_three[w] : "",
                              is_fp8 ? "--target tiny" : "");
                bool holds = CHECK(count_steps(report, "strategy", strategies[asked]) > 0);
                holds &= decodes ? CHECK_EQ(figure(report, "measured.nccl_bytes_sent") > 0, asked == NONE)
                                 : ran_as(report, asked);
                if (!holds) fprintf(stderr, "  %s on %d ranks with %s\n", names[w], meshes[m], strategies[asked]);
                arena_free(&scratch);
            }
}

int main(void) {
    RUN(every_dim_of_either_operand);
    RUN(every_spelling);
    RUN(uneven_blocks_on_a_sub_mesh);
    RUN(fp8_with_both_kinds_of_scales);
    RUN(slots_in_pieces);
    RUN(what_must_not_be_cut_into_slots);
    if (is_soak()) RUN(the_workloads_in_every_strategy); /* TCC_SOAK */
    arena_free(&arena);
    return test_summary();
}
