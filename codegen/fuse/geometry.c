/* Threads, tiles and grid for a nest whose loops are rows and columns. This is where a reduction is split: by then it
 * shares its loops with all that it was fused with, and its parts are simply the blocks of their tiling. */
#include "codegen/fuse/tiling.h"

enum {
    WARP = 32,
    VECTOR_BYTES = 16,
    SECTOR_BYTES = 32,

    EASY_REGISTERS = 32, /* that a thread's part of a row takes, by preference */
    MOST_REGISTERS = 64, /* and at most */
    LAST_BLOCK_BYTES = 64 << 10,
    PARTIAL_RATIO = 50, /* the partials are at most this fraction of the traffic, if there is a choice */
    FLAG_BYTES = 16,

    DEAR_WORDS = 4, /* of a row's totals */
    LARGEST_CLUSTER = 8,
    CLUSTER_STEPS = 8,
    BLOCKS_TO_OVERLAP = 3, /* on an SM, so that some load while others compute */
    FEW_WAVES = 16,        /* of blocks. With fewer, the last one leaves a noticeable part of the GPU idle */
    PREFETCHED_BYTES = 32 << 10,
};

static int64_t power_of_two(int64_t at_least) {
    int64_t power = 1;
    while (power < at_least) power *= 2;
    return power;
}

static int64_t clamp64(int64_t x, int64_t low, int64_t high) { return max64(low, min64(x, high)); }

int64_t span_elements(const Tiling *t, Span span) {
    return span == SPAN_ROW ? t->rows.size : span == SPAN_COLUMN ? t->columns.size : 1;
}

int64_t span_parts(const Tiling *t, Span span) {
    return span == SPAN_ROW ? t->column_groups : span == SPAN_COLUMN ? t->row_groups : t->row_groups * t->column_groups;
}

int64_t tile_lines(const Tiling *t) { return t->tile_rows * (t->tile_in_row ? t->columns.size / t->segment : 1); }

int64_t line_length(const Tiling *t) { return t->tile_in_row ? t->segment : min64(tile_columns(t), t->columns.size); }

int tile_pitch(const Tiling *t) { return (int)round_up(line_length(t), WARP); }

/* As tcc_tile lays it out: each group of lines is skewed by up to 128 bytes against the one before. */
int tile_bytes(const Tiling *t, int element_bytes) {
    return (int)tile_lines(t) * (tile_pitch(t) * element_bytes + VECTOR_BYTES) + 128;
}

typedef struct {
    const Target *target;
    const Demand *demand;
    Tiling *t;
    int64_t vectors;  /* in a row */
    int most_threads; /* so that a reduction's scratch always fits */
    int threads;      /* the usual number */
} Fit;

static int64_t transposed_bytes(const Fit *f) {
    const Demand *d = f->demand;
    if (!d->transposed_count) return 0;
    if (min64(tile_columns(f->t), f->t->columns.size) > f->target->shared_bytes_per_block) return INT32_MAX;
    return tile_lines(f->t) * tile_pitch(f->t) * d->transposed_bytes +
           (int64_t)d->transposed_count * tile_bytes(f->t, 0);
}

static int64_t column_dump_bytes(const Tiling *t) {
    int64_t pitch = t->row_threads + (t->width > 1 ? WARP / t->width : 0);
    return 4 * t->words[SPAN_COLUMN] * t->rows_at_once * t->steps * t->width * pitch;
}

/* The threads that must lie on one segment, side by side. */
static int least_row_threads(const Tiling *t) {
    return t->words[SPAN_SEGMENT] || t->words[SPAN_STRIPE] ? segment_threads(t) : 1;
}

static int common_scratch_bytes(const Fit *f) {
    const Tiling *t = f->t;
    int64_t totals = tiling_threads(t) / WARP, group = max64(WARP, segment_threads(t));
    if (t->words[SPAN_STRIPE] && t->row_threads > group) totals = tiling_threads(t) / group * t->segment;
    return FLAG_BYTES + (int)round_up(totals * f->demand->most_words * 4, VECTOR_BYTES);
}

static int row_scratch_bytes(const Fit *f) {
    const Tiling *t = f->t;
    int64_t warps = t->row_threads > WARP ? t->row_threads * t->rows_at_once / WARP : 0;
    int words = t->words[SPAN_ROW] + (t->cluster ? t->words[SPAN_SCALAR] : 0);
    return common_scratch_bytes(f) + (int)round_up(warps * words * 4, VECTOR_BYTES);
}

static bool fits(const Fit *f) {
    int64_t room = f->target->shared_bytes_per_block;
    return row_scratch_bytes(f) + transposed_bytes(f) <= room && FLAG_BYTES + column_dump_bytes(f->t) <= room;
}

static void set_threads(Fit *f, int64_t row_threads, int threads) {
    Tiling *t = f->t;
    if (f->demand->request.threads) threads = f->demand->request.threads;
    row_threads = max64(row_threads, least_row_threads(t));
    t->row_threads = (int)min64(row_threads, f->demand->request.threads ? threads : f->most_threads);
    t->rows_at_once = (int)max64(1, threads / t->row_threads);
    if (!f->demand->request.threads) /* no idle warps */
        t->rows_at_once = (int)min64(t->rows_at_once, max64(power_of_two(t->rows.size), WARP / t->row_threads));
    t->tile_rows = t->rows_at_once;
}

static bool transposes_rows(const Fit *f) { return f->demand->transposed_count && !f->t->tile_in_row; }

static bool fewer_rows_at_once(Fit *f) {
    Tiling *t = f->t;
    if (t->rows_at_once == 1 || tiling_threads(t) == WARP || f->demand->request.threads) return false;
    if (t->tile_rows == t->rows_at_once && !transposes_rows(f)) t->tile_rows /= 2;
    t->rows_at_once /= 2;
    return true;
}

static int64_t registers_for_row(const Fit *f) {
    return f->t->steps * f->t->width * (f->demand->request.cached_loads + f->t->words[SPAN_COLUMN]);
}

/* Keeps what several passes read in registers, or else shared memory, or else both. */
static void hold_rows(Fit *f) {
    Tiling *t = f->t;
    const TilingRequest *request = &f->demand->request;
    if (!request->cached_loads) return;
    /* A large block with more registers would have an SM to itself. */
    bool is_large = tiling_threads(t) > (t->words[SPAN_COLUMN] || f->demand->transposed_count ? 512 : 256);
    if (registers_for_row(f) <= (is_large ? EASY_REGISTERS : MOST_REGISTERS)) {
        t->register_steps = (int)t->steps;
        return;
    }
    int64_t room = f->target->shared_bytes_per_block - row_scratch_bytes(f) - transposed_bytes(f);
    int64_t shared_steps = min64(t->steps, room / ((int64_t)tiling_threads(t) * t->width * request->cached_bytes));
    int64_t left = t->steps - shared_steps;
    if (left * t->width * request->cached_loads > EASY_REGISTERS) return;
    t->register_steps = (int)left;
    t->shared_steps = (int)shared_steps;
}

/* Of an SM's shared memory, after the blocks' scratch. */
static int64_t room_for_rows(const Fit *f) { return f->target->shared_bytes_per_sm * 15 / 16; }

/* A row that would leave an SM with one block, or not fit at all, waits in the shared memory of several. */
static bool fit_cluster(Fit *f) {
    const Demand *d = f->demand;
    const Tiling before = *f->t;
    Tiling *t = f->t;
    int64_t bytes = t->columns.size * d->request.cached_bytes, room = room_for_rows(f);
    if (!d->may_cluster || !d->needs_whole_rows || 2 * bytes <= room || d->transposed_count || t->words[SPAN_COLUMN] ||
        t->words[SPAN_STRIPE] || least_row_threads(t) > WARP)
        return false;
    for (t->cluster = 2; t->cluster < LARGEST_CLUSTER; t->cluster *= 2)
        if (BLOCKS_TO_OVERLAP * bytes <= room * t->cluster &&
            t->rows.size * t->cluster >= f->target->sms * BLOCKS_TO_OVERLAP * FEW_WAVES)
            break;
    int64_t most = min64(f->most_threads, 2 * bytes <= room * t->cluster ? 512 : 1024);
    t->row_threads = t->cluster * (int)clamp64(power_of_two(f->vectors / CLUSTER_STEPS / t->cluster), WARP, most);
    t->whole_rows = true;
    t->rows_at_once = t->tile_rows = 1;
    t->steps = ceil_div(f->vectors, t->row_threads);
    bytes = t->steps * tiling_threads(t) * t->width * d->request.cached_bytes;
    if (row_scratch_bytes(f) + bytes > f->target->shared_bytes_per_block) {
        *t = before;
        return false;
    }
    t->shared_steps = (int)t->steps;
    return true;
}

static const char *fit_whole_rows(Fit *f) {
    Tiling *t = f->t;
    const Demand *d = f->demand;
    int64_t columns = t->columns.size, column_words = t->words[SPAN_COLUMN];
    /* Beside totals over columns few blocks fit anyway, and fewer threads on a row spend less on meeting. */
    int64_t registers =
        column_words && d->request.cached_loads && t->words[SPAN_ROW] >= DEAR_WORDS ? MOST_REGISTERS : EASY_REGISTERS;
    int64_t part = max64(t->width, registers / max64(1 + transposes_rows(f), d->request.cached_loads + column_words));
    int64_t row_threads = power_of_two(ceil_div(columns, part)), widest = power_of_two(f->vectors);
    row_threads = max64(row_threads, t->width > 2 ? WARP / 2 : WARP);
    while (t->rows.size * row_threads < f->target->sms * USUAL_THREADS && row_threads < widest) row_threads *= 2;
    bool fills_an_sm = 2 * columns * d->request.cached_bytes > room_for_rows(f) && !column_words;
    set_threads(f, min64(min64(row_threads, widest), fills_an_sm ? 1024 : 512), f->threads);
    t->whole_rows = true;
    t->column_groups = 1;
    t->steps = ceil_div(f->vectors, t->row_threads);
    if (t->steps * t->width * column_words > (tiling_threads(t) > 512 ? EASY_REGISTERS : MOST_REGISTERS))
        return "a row's worth of column totals does not fit in registers";
    if (t->width * t->words[SPAN_STRIPE] > EASY_REGISTERS) return "the totals of stripes do not fit in registers";
    if (transposes_rows(f)) {
        int least_rows = (int)min64(SECTOR_BYTES / d->narrowest_transposed, power_of_two(t->rows.size));
        t->tile_rows = (int)max64(t->rows_at_once, least_rows);
        /* A tile that leaves room for one block on an SM needs a large block. */
        if (transposed_bytes(f) > f->target->shared_bytes_per_sm / 4 && !column_words && !d->request.threads)
            t->rows_at_once = (int)clamp64(f->most_threads / t->row_threads, 1, t->tile_rows);
    }
    while (!fits(f))
        if (!fewer_rows_at_once(f)) return "enough rows for whole sectors do not fit in shared memory";
    hold_rows(f);
    return NULL;
}

static const char *fit_tiles(Fit *f) {
    Tiling *t = f->t;
    int narrowest = f->demand->narrowest_transposed;
    set_threads(f, min64(power_of_two(f->vectors), t->width > 1 ? 16 : WARP), f->threads);
    t->steps = t->width > 1 ? 1 : min64(2, ceil_div(f->vectors, t->row_threads));
    t->tile_rows = (int)max64(t->rows_at_once, min64(min64(64, 128 / narrowest), power_of_two(t->rows.size)));
    while (!fits(f)) {
        if (t->tile_rows > max64(t->rows_at_once, SECTOR_BYTES / narrowest)) {
            t->tile_rows /= 2;
        } else if (t->row_threads > max64(WARP / t->width, least_row_threads(t)) && tiling_threads(t) > WARP &&
                   !f->demand->request.threads) {
            t->row_threads /= 2;
        } else if (!fewer_rows_at_once(f)) {
            return "the transposed tiles do not fit in shared memory";
        }
    }
    return NULL;
}

static const char *fit_column_strips(Fit *f) {
    set_threads(f, min64(power_of_two(f->vectors), WARP), f->threads);
    f->t->steps = 1;
    while (!fits(f) || f->t->width * f->t->words[SPAN_COLUMN] > MOST_REGISTERS) {
        if (f->t->width * f->t->words[SPAN_COLUMN] <= MOST_REGISTERS && fewer_rows_at_once(f)) continue;
        if (f->t->width == 1) return "the column totals do not fit in shared memory";
        f->t->width /= 2;
    }
    return NULL;
}

static int64_t resident_blocks(const Fit *f) {
    const Tiling *t = f->t;
    int64_t threads = t->words[SPAN_COLUMN] ? f->target->threads_per_sm / 2 : f->target->threads_per_sm;
    bool is_heavy = t->register_steps && registers_for_row(f) > EASY_REGISTERS && tiling_threads(t) <= 256;
    if (t->words[SPAN_COLUMN] && is_heavy) threads /= 2;
    int64_t by_shared = f->target->shared_bytes_per_sm / (row_scratch_bytes(f) + transposed_bytes(f));
    return f->target->sms * clamp64(min64(threads / tiling_threads(t), by_shared), 1, WARP);
}

static void fit_runs(Fit *f) {
    Tiling *t = f->t;
    set_threads(f, min64(power_of_two(f->vectors), f->threads), f->threads);
    int64_t longest = ceil_div(f->vectors, t->row_threads), row_tiles = ceil_div(t->rows.size, t->tile_rows);
    bool reduces = t->words[SPAN_ROW] || t->words[SPAN_SCALAR];
    /* Enough loads in flight for each thread, but only once there are enough blocks. */
    t->steps = clamp64(longest * row_tiles / resident_blocks(f), 1, min64(longest, max64(2, 8 / t->width)));
    if (reduces)
        t->steps = clamp64(ceil_div(longest, ceil_div(resident_blocks(f), row_tiles)), min64(longest, 8), longest);
}

static void fit_in_order(Fit *f) {
    Tiling *t = f->t;
    int asked = f->demand->request.threads;
    t->row_threads = asked ? asked : (int)clamp64(power_of_two(f->vectors), WARP, f->threads);
    t->rows_at_once = t->tile_rows = 1;
    t->steps = 1;
}

static int64_t last_block_bytes(const Fit *f) { return min64(LAST_BLOCK_BYTES, f->target->shared_bytes_per_block); }

static void choose_row_groups(Fit *f) {
    Tiling *t = f->t;
    int64_t tiles = ceil_div(t->rows.size, t->tile_rows), most = INT32_MAX / t->column_groups;
    if (t->in_order) {
        most = min64(f->demand->owners, ceil_div(resident_blocks(f), t->column_groups));
    } else if (t->words[SPAN_COLUMN]) {
        int64_t affordable = t->traffic / PARTIAL_RATIO / (4 * t->words[SPAN_COLUMN] * t->columns.size);
        most = clamp64(resident_blocks(f) / t->column_groups, 1, max64(1, affordable));
        /* Idle SMs cost more than partials do. */
        if (t->traffic / (most * t->column_groups) > f->target->shared_bytes_per_block)
            most = max64(most, min64(f->target->sms / t->column_groups, affordable * PARTIAL_RATIO / 8));
    } else if (t->words[SPAN_SCALAR] && t->cluster) {
        most = max64(1, last_block_bytes(f) / (4 * t->words[SPAN_SCALAR]));
    } else if (t->words[SPAN_SCALAR]) {
        most = ceil_div(4 * resident_blocks(f), t->column_groups);
    }
    t->row_groups = clamp64(tiles, 1, min64(most, INT32_MAX / blocks_on_a_row(t)));
    t->prefetches = t->register_steps == t->steps && t->tile_loop < 0 && takes_several_tiles(t) &&
                    resident_blocks(f) < BLOCKS_TO_OVERLAP * f->target->sms &&
                    t->columns.size * f->demand->request.cached_bytes <= PREFETCHED_BYTES;
}

static void choose_finish(Fit *f) {
    Tiling *t = f->t;
    int64_t limit = last_block_bytes(f);
    for (Span span = 0; span < (Span)REDUCED_SPANS; span++) {
        if (!t->words[span]) continue;
        int64_t bytes = 4 * t->words[span] * span_elements(t, span), parts = span_parts(t, span);
        if (parts == 1) {
            t->finish[span] = FINISH_DIRECT;
        } else if (bytes * parts > limit && f->demand->only_extremes[span] && t->key_bytes + bytes <= limit) {
            t->finish[span] = FINISH_ATOMICS;
            t->key_bytes += bytes;
        } else {
            t->finish[span] = FINISH_PARTIALS;
            t->partial_bytes += bytes * parts;
        }
    }
    t->second_launch = t->partial_bytes > limit;
}

static void lay_out_shared_memory(Fit *f) {
    Tiling *t = f->t;
    int64_t threads = tiling_threads(t);
    t->totals_at = common_scratch_bytes(f);
    t->tiles_at = row_scratch_bytes(f);
    t->cache_at = t->tiles_at + (int)transposed_bytes(f);
    int64_t bytes = t->cache_at + t->shared_steps * threads * t->width * f->demand->request.cached_bytes;
    /* What follows the rows takes the place of all that. */
    bytes = max64(bytes, FLAG_BYTES + column_dump_bytes(t));
    if (t->partial_bytes) bytes = max64(bytes, FLAG_BYTES + 4 * threads * f->demand->most_words);
    t->shared_bytes = f->demand->most_words || f->demand->transposed_count || t->shared_steps ? (int)bytes : 0;
}

static const char *fit_block(Fit *f) {
    Tiling *t = f->t;
    const Demand *d = f->demand;
    if (t->in_order) {
        fit_in_order(f);
        return NULL;
    }
    if (fit_cluster(f)) return NULL;
    bool has_rows_to_spare = t->rows.size >= 2 * f->target->sms || f->vectors <= 8 * (int64_t)f->threads;
    if (d->needs_whole_rows || (t->words[SPAN_ROW] && has_rows_to_spare)) {
        Tiling before = *t;
        const char *fault = fit_whole_rows(f);
        if (!fault || d->needs_whole_rows) return fault;
        *t = before;
    }
    if (d->transposed_count) return fit_tiles(f);
    if (t->words[SPAN_COLUMN]) return fit_column_strips(f);
    fit_runs(f);
    return NULL;
}

const char *choose_geometry(const Target *target, const Demand *demand, Tiling *t) {
    t->width = demand->request.width ? demand->request.width : (int)min64(8, VECTOR_BYTES / demand->widest_element);
    while ((t->segment_loops ? t->segment : t->columns.size) % t->width) t->width /= 2;
    if (t->segment > INT32_MAX) return "the segments are too long";
    if (power_of_two(least_row_threads(t)) != least_row_threads(t))
        return "a segment would not take a power of two of threads";
    if (t->words[SPAN_STRIPE] && t->columns.size * demand->widest_element > target->shared_bytes_per_block)
        return "a row of stripes does not fit on chip";
    Fit f = {target, demand, t, t->columns.size / t->width, WARP, 0};
    while (f.most_threads < 1024 && 2 * f.most_threads * 32 <= target->shared_bytes_per_block) f.most_threads *= 2;
    f.threads = (int)min64(demand->usual_threads, f.most_threads);
    const char *fault = fit_block(&f);
    if (fault) return fault;
    if (t->row_threads < least_row_threads(t)) return "a segment would take more threads than a block has";
    t->column_groups = ceil_div(t->columns.size, tile_columns(t));
    choose_row_groups(&f);
    choose_finish(&f);
    lay_out_shared_memory(&f);
    return NULL;
}
