/* How many rows and warps a block of a thin matmul takes. The four forms, and where each is best, were timed on an
 * H100 with a hand-written kernel of the same shape. */
#include "codegen/thin/thin.h"
#include "codegen/tuning.h"

enum {
    WARP = 32,
    REGISTERS_ON_AN_SM = 64 << 10,
    MOST_WEIGHT_REGISTERS = 96,
    OTHER_REGISTERS = 28,   /* addresses, counters and a piece in the making */
    STAGING_REGISTERS = 16, /* to compute x */
    MOST_SUM_REGISTERS = 48,
    SHORT_ROW = 1024,
    SHARED_BYTES_A_WARP = 9 << 10,
};

int64_t part_blocks(const Part *part, int tiles) {
    return ceil_div(part_units(part), (is_paired(part) ? 8 : 16) * tiles);
}

/* A weight has less than a byte. */
static bool is_dense(const ThinMatmul *thin) { return chunk_size(thin->chunk) > 2 * PIECE; }

static ThinGeometry usual_form(const Plan *plan, const ThinMatmul *thin, Dtype dtype) {
    int64_t rows = 0, tokens = thin->products.items->tokens, sms = plan->target->sms;
    FOR_EACH (part, thin->parts) rows += part_units(part) * (1 + is_paired(part));
    bool is_busy = is_dense(thin) || (tokens > 8 && thin->is_widened);
    const char *usual = rows <= 16 * sms   ? "16x8"
                        : rows <= 32 * sms ? (is_dense(thin) || tokens > 8 ? "32x16" : "16x8")
                        : is_busy          ? "64x8"
                                           : "32x8";
    const char *choice =
        tuned(plan->options.tuning, usual, "16x8 32x8 32x16 64x8",
              "rows and warps of a block for %s %lld x %lld x %lld, %d weights in %d bytes", dtype_name(dtype),
              LL(tokens), LL(rows), LL(thin->products.items->depth), chunk_size(thin->chunk), 4 * thin->chunk_words);
    ThinGeometry g = {.warps = choice[3] == '8' ? 8 : 16};
    g.tiles = choice[0] == '1' ? 1 : choice[0] == '3' ? 2 : 4;
    /* A lane has 16 loads of 16 bytes in flight, or 8 where there are more warps. */
    g.steps = (g.tiles * g.warps > 16 ? 2 : 4) * (thin->chunk_words <= 2 ? 2 : 1);
    return g;
}

/* A lane's rows follow each other, so they may cross neither the end of a range nor that of a run. */
static bool divides_parts(const ThinMatmul *thin, int tiles) {
    FOR_EACH (part, thin->parts)
        if (part_units(part) % tiles || part->run % tiles) return false;
    return true;
}

/* As tcc_thin lays it out. */
static int warp_bytes(const ThinMatmul *thin, const ThinGeometry *g, Dtype dtype) {
    int slots = 4 * g->steps * chunk_size(thin->chunk) * dtype_bytes(dtype) / 16;
    return (int)(thin->products.items->tokens * max64(16 * (slots | 4), 4 * (16 * g->tiles + 4)));
}

static int weight_registers(const ThinMatmul *thin, const ThinGeometry *g) {
    return 2 * g->tiles * (g->steps * thin->chunk_words + thin->row_words);
}

static int sum_registers(const ThinMatmul *thin, const ThinGeometry *g, Dtype dtype) {
    int tokens = (int)thin->products.items->tokens;
    return g->tiles * (dtype == DT_F32 ? 2 * tokens + 2 * PIECE : 4 * (int)ceil_div(tokens, 8));
}

/* As counted in nvcc's code. */
static int widening_registers(const ThinMatmul *thin) {
    if (!thin->in_pairs) return is_dense(thin) ? 80 : 32;
    return is_dense(thin) ? 48 : thin->is_widened ? 8 : 0;
}

/* Makes the form smaller until nothing spills. nvcc keeps many weights in the making if they take long to widen. */
static void fit_registers(const ThinMatmul *thin, Dtype dtype, ThinGeometry *g) {
    bool is_long = !thin->in_pairs && chunk_size(thin->chunk) > (dtype == DT_F32 ? PIECE : 2 * PIECE);
    if (is_long || dtype == DT_F32) g->warps = 8;
    if (is_long) g->steps = 1, g->tiles = (int)min64(g->tiles, 2);
    int most = g->warps > 8 || dtype == DT_F32 ? MOST_WEIGHT_REGISTERS / 2 : MOST_WEIGHT_REGISTERS;
    while (!divides_parts(thin, g->tiles) || (g->tiles > 1 && sum_registers(thin, g, dtype) > MOST_SUM_REGISTERS))
        g->tiles /= 2;
    while (g->steps > 1 && weight_registers(thin, g) > most) g->steps /= 2;
    while (g->tiles > 1 && weight_registers(thin, g) > most) g->tiles /= 2;
}

static int shared_bytes(const ThinMatmul *thin, const ThinGeometry *g, Dtype dtype, int kept_bytes) {
    return 16 + 16 * g->warps + (int)round_up(thin->products.items->tokens * kept_bytes, 16) +
           g->warps * warp_bytes(thin, g, dtype);
}

ThinGeometry thin_geometry(const Plan *plan, const ThinMatmul *thin, bool copies_x, int kept_bytes) {
    const Target *target = plan->target;
    const ThinProduct *p = thin->products.items;
    Dtype dtype = plan_node(plan, x_of(plan, p))->dtype;
    ThinGeometry g = usual_form(plan, thin, dtype);
    fit_registers(thin, dtype, &g);
    while (g.steps > 1 && warp_bytes(thin, &g, dtype) > SHARED_BYTES_A_WARP) g.steps /= 2;
    /* Every warp must have a batch. */
    while (ceil_div(p->depth, 4 * (int64_t)g.steps * chunk_size(thin->chunk)) < g.warps)
        *(g.warps > 4 || g.steps == 1 ? &g.warps : &g.steps) /= 2;
    while (g.warps > 1 && shared_bytes(thin, &g, dtype, kept_bytes) > target->shared_bytes_per_block) g.warps /= 2;
    g.shared_bytes = shared_bytes(thin, &g, dtype, kept_bytes);
    /* A short row's totals are left to one warp, which needs no barrier. */
    g.token_threads = p->depth <= SHORT_ROW ? WARP : WARP * g.warps;
    while (g.token_threads * p->tokens > WARP * (int64_t)g.warps) g.token_threads /= 2;
    int registers = weight_registers(thin, &g) + sum_registers(thin, &g, dtype) + OTHER_REGISTERS +
                    (copies_x ? 0 : STAGING_REGISTERS) + widening_registers(thin);
    g.blocks_on_an_sm = (int)min64(REGISTERS_ON_AN_SM / (WARP * max64(g.warps, 8) * round_up(registers, 8)),
                                   target->shared_bytes_per_sm / (g.shared_bytes + 1024));
    FOR_EACH (part, thin->parts) g.blocks += part_blocks(part, g.tiles);
    return g;
}
