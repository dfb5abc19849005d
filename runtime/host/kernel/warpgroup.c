/* What four warps do together: trading registers, and wgmma. A product is computed when it is issued, into a tile that
 * goes back to the threads' registers at the wait. */
#include "runtime/host/floats.h"
#include "runtime/host/kernel/kernel.h"
#include "runtime/host/kernel/tensor_core.h"

enum { WARPS = TWIN_WARPGROUP / TWIN_WARP, LEAST_REGISTERS = 24 };
enum { PRODUCT_BYTES = 32, SWIZZLE_BYTES = 1024, MMA_SYNC_PRODUCTS = 16 * 8 * 16 };

/* Sums, or with no tile a left operand, that products in flight are using. */
typedef struct {
    tcc_twin_registers *registers[TWIN_WARPGROUP];
    float *sums[TWIN_WARPGROUP], *tile;
    int columns;
    uint32_t last_group;
} register_hold;

typedef struct {
    twin_lane *threads;
    uint32_t come; /* a bit a warp */
    int registers, wanted_registers;
    TWIN_LIST(register_hold) holds;
    TWIN_LIST(uint32_t) groups_in_flight; /* of each product, the oldest first */
} warpgroup;

struct twin_warpgroups {
    int spare_registers;
    warpgroup all[TWIN_MAX_THREADS / TWIN_WARPGROUP];
};

/* Each thread starts with as many registers as the launch bounds leave room for. */
static warpgroup *my_warpgroup(void) {
    twin_block *block = twin_at.block;
    const twin_launch_work *work = twin_at.launch->work;
    if (!work->for_hopper)
        twin_kernel_fault("illegal instruction", "needs sm_90a, in a kernel without TCC_HOPPER_BOUNDS");
    if (work->threads % TWIN_WARPGROUP) twin_kernel_fault("divergent warpgroup", "is in a block with a partial one");
    if (!block->warpgroups) {
        block->warpgroups = twin_zeroed(sizeof *block->warpgroups);
        for (int first = 0; first < work->threads; first += TWIN_WARPGROUP)
            block->warpgroups->all[first / TWIN_WARPGROUP] =
                (warpgroup){block->lanes + first,
                            .registers = (int)twin_min(TWIN_MOST_REGISTERS, TWIN_SM_REGISTERS / work->bound / 8 * 8)};
    }
    return &block->warpgroups->all[twin_at.lane->index / TWIN_WARPGROUP];
}

static void wake(const warpgroup *group) {
    for (int i = 0; i < WARPS; i++) twin_at.block->warps[group->threads->index / TWIN_WARP + i].ready = UINT32_MAX;
}

/* Parks the warp, and gives the warpgroup if all of it has now come, with the same first `bytes` of what it brought. */
static warpgroup *gather(twin_warp *warp, size_t bytes) {
    warpgroup *group = my_warpgroup();
    warp->ready = 0;
    group->come |= 1u << warp->index % WARPS;
    if (group->come != (1u << WARPS) - 1) return NULL;
    group->come = 0;
    for (const twin_lane *first = group->threads, *other = first; other < first + TWIN_WARPGROUP; other++)
        if (other->warp_op != first->warp_op || other->line != first->line ||
            other->counts.product_groups != first->counts.product_groups ||
            memcmp(other->brought, first->brought, bytes) != 0)
            twin_kernel_fault("divergent warpgroup",
                              "meets thread %d on line %d and thread %d on line %d, which differ in "
                              "their instructions, operands or commits",
                              first->index, first->line, other->index, other->line);
    return group;
}

typedef struct {
    int count, grows;
} trade;

static void run_trade(twin_warp *warp) {
    warpgroup *group = gather(warp, sizeof(trade));
    if (!group) return;
    const trade *asked = twin_at.lane->brought;
    if (asked->count % 8 || asked->count < LEAST_REGISTERS || asked->count > TWIN_MOST_REGISTERS ||
        (asked->grows ? asked->count < group->registers : asked->count > group->registers))
        twin_kernel_fault("illegal instruction", "%s from %d registers to %d", asked->grows ? "grows" : "shrinks",
                          group->registers, asked->count);
    group->wanted_registers = asked->count;
    struct twin_warpgroups *groups = twin_at.block->warpgroups;
    for (int i = -1; i < twin_at.launch->warps / WARPS; i++) {
        warpgroup *served = i < 0 ? group : &groups->all[i];
        int more = (served->wanted_registers - served->registers) * TWIN_WARPGROUP;
        if (!served->wanted_registers || more > groups->spare_registers) continue;
        groups->spare_registers -= more;
        served->registers = served->wanted_registers, served->wanted_registers = 0;
        wake(served);
    }
}

void tcc_twin_trade_registers(int count, int grows, int line) {
    my_warpgroup();
    twin_join_warp(run_trade, &(trade){count, grows}, line);
}

void tcc_twin_begin_products(void) { tcc_twin_now.product_fences = ++twin_at.lane->counts.product_fences; }
void tcc_twin_commit_products(void) { twin_at.lane->counts.product_groups++; }

void tcc_twin_refuse_registers(const tcc_twin_registers *registers) {
    twin_kernel_fault("registers in use", registers->state == TCC_TWIN_IN_FLIGHT
                                              ? "touches those of a product before the wait for it"
                                              : "touches sums with no tcc_pin since the wait for them");
}

/* Where in a tile of so many columns a thread's value i belongs. */
static int place_of(int thread, int i, int columns) {
    int row = thread / TWIN_WARP * 16 + thread % TWIN_WARP / 4 + i / 2 % 2 * 8;
    return row * columns + i / 4 * 8 + thread % 4 * 2 + i % 2;
}

static register_hold *hold_registers(warpgroup *group, bool of_sums) {
    const tcc_twin_product *first = group->threads->brought;
    register_hold *hold = NULL;
    for (int i = 0; i < group->holds.count; i++)
        if (group->holds.items[i].registers[0] == (of_sums ? first->sums_registers : first->held_registers))
            hold = &group->holds.items[i];
    bool is_new = !hold;
    if (is_new) {
        hold = TWIN_PUSH(group->holds);
        hold->columns = of_sums ? first->columns : 0;
        hold->tile = of_sums ? twin_resize(NULL, sizeof(float) * TWIN_TILE_ROWS * (size_t)hold->columns) : NULL;
    }
    hold->last_group = group->threads->counts.product_groups;
    for (int thread = 0; thread < TWIN_WARPGROUP; thread++) {
        const tcc_twin_product *product = group->threads[thread].brought;
        tcc_twin_registers *registers = of_sums ? product->sums_registers : product->held_registers;
        if (is_new ? registers->state == TCC_TWIN_IN_FLIGHT : registers != hold->registers[thread])
            twin_kernel_fault("divergent warpgroup", "is in one whose threads name different registers");
        if (!is_new) continue;
        registers->state = TCC_TWIN_IN_FLIGHT;
        hold->registers[thread] = registers, hold->sums[thread] = product->sums;
        for (int i = 0; first->adds && i < hold->columns / 2; i++)
            hold->tile[place_of(thread, i, hold->columns)] = product->sums[i];
    }
    return hold;
}

static cudaDataType_t type_of(const tcc_twin_operand *operand) {
    static const cudaDataType_t types[] = {CUDA_R_16BF, CUDA_R_16F, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2};
    return types[operand->type];
}

static uint32_t field(uint64_t descriptor, int first_bit) { return (uint32_t)(descriptor >> first_bit & 0x3fff) << 4; }

/* Copies `count` rows of a or columns of b, as [count][k] or, if they are transposed, [k][count]. Of all that a
 * descriptor can say, only boxes in the 128-byte swizzle are known. */
static void read_operand(char *to, const tcc_twin_operand *operand, int count, twin_access *access) {
    const uint64_t fields = 0x3fff | UINT64_C(0x3fff) << 16 | UINT64_C(0x3fff) << 32, swizzle = UINT64_C(1) << 62;
    uint32_t start = field(operand->descriptor, 0), leading = field(operand->descriptor, 16);
    uint32_t stride = field(operand->descriptor, 32), in_pattern = start % SWIZZLE_BYTES;
    bool placed = operand->transposed
                      ? !in_pattern && (count == TCC_BOX_ROWS || (leading && leading % SWIZZLE_BYTES == 0))
                      : in_pattern < TCC_BOX_ROW_BYTES && in_pattern % PRODUCT_BYTES == 0;
    if ((operand->descriptor & ~fields) != swizzle || stride != SWIZZLE_BYTES || !placed)
        twin_kernel_fault("illegal instruction", "multiplies with descriptor %#llx, which is not that of boxes",
                          (unsigned long long)operand->descriptor);
    uint32_t rows = operand->transposed ? TWIN_HALF_DEPTH : (uint32_t)count;
    uint32_t width = operand->transposed ? 2 * (uint32_t)count : PRODUCT_BYTES;
    uint32_t run = operand->transposed ? TCC_BOX_ROW_BYTES : PRODUCT_BYTES;
    /* The swizzle moves a chunk only within its aligned run of 32 or 128 bytes, or moves that whole run. */
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t byte = 0; byte < width; byte += run) {
            uint32_t at = start + row / 8 * stride + row % 8 * TCC_BOX_ROW_BYTES + byte / TCC_BOX_ROW_BYTES * leading;
            at ^= at / TCC_BOX_ROW_BYTES % 8 * TWIN_CHUNK;
            const char *from = twin_shared_at(twin_at.block, at & -run, (int)run, TWIN_CHUNK, access);
            for (uint32_t i = 0; i < run; i += TWIN_CHUNK, to += TWIN_CHUNK)
                memcpy(to, from + ((at & (run - 1)) ^ i), TWIN_CHUNK);
        }
}

static void read_held_operand(uint16_t *to, const warpgroup *group) {
    for (int thread = 0; thread < TWIN_WARPGROUP; thread++) {
        const tcc_twin_product *product = group->threads[thread].brought;
        for (int i = 0; i < 4; i++)
            memcpy(to + place_of(thread, 2 * i, TWIN_HALF_DEPTH), &product->held[i], sizeof(uint32_t));
    }
}

/* From [rows][columns] as they were read, to f32 in that order or turned. */
static void widen(float *to, const void *from, int64_t rows, int64_t columns, cudaDataType_t type, bool turns) {
    static float unturned[TWIN_MAX_COLUMNS * TWIN_FP8_DEPTH];
    twin_widen(turns ? unturned : to, from, rows * columns, type);
    for (int64_t column = 0; turns && column < columns; column++)
        for (int64_t row = 0; row < rows; row++) to[column * rows + row] = unturned[row * columns + column];
}

/* Every thread must know that the operands are there. Most share their views. */
static twin_access start_product(warpgroup *group) {
    static twin_view views[TWIN_WARPGROUP];
    twin_access access = {.clock = VIEW_ASYNC_SHARED, .thread = UINT32_MAX, .views = views};
    TCC_FOR_EACH (lane, group->threads, TWIN_WARPGROUP) {
        lane->counts.products++;
        if (tcc_twin_now.watched && (lane == group->threads || memcmp(&lane->view, &lane[-1].view, sizeof *views) != 0))
            views[access.view_count++] = lane->view;
    }
    *TWIN_PUSH(group->groups_in_flight) = group->threads->counts.product_groups;
    access.stamp = twin_stamp_of(group->threads, AGENT_PRODUCTS, group->threads->counts.products);
    return access;
}

static void run_product(twin_warp *warp) {
    static uint16_t read[TWIN_MAX_COLUMNS * TWIN_HALF_DEPTH];
    static float a[TWIN_TILE_ROWS * TWIN_FP8_DEPTH], b[TWIN_FP8_DEPTH * TWIN_MAX_COLUMNS];
    warpgroup *group = gather(warp, offsetof(tcc_twin_product, sums));
    if (!group) return;
    const tcc_twin_product *product = twin_at.lane->brought;
    int columns = product->columns, depth = PRODUCT_BYTES / twin_float_bytes(type_of(&product->a));
    twin_access access = start_product(group);
    if (product->held) {
        hold_registers(group, false);
        read_held_operand(read, group);
    } else {
        read_operand((char *)read, &product->a, TWIN_TILE_ROWS, &access);
    }
    bool turned = product->a.transposed;
    widen(a, read, turned ? depth : TWIN_TILE_ROWS, turned ? TWIN_TILE_ROWS : depth, type_of(&product->a), turned);
    read_operand((char *)read, &product->b, columns, &access);
    turned = !product->b.transposed;
    widen(b, read, turned ? columns : depth, turned ? depth : columns, type_of(&product->b), turned);
    float *tile = hold_registers(group, true)->tile;
    if (!product->adds) memset(tile, 0, sizeof(float) * TWIN_TILE_ROWS * (size_t)columns);
    (depth == TWIN_FP8_DEPTH ? twin_multiply_fp8 : twin_multiply_halves)(tile, a, b, columns);
    twin_counters(twin_at.launch->op)->mma_instructions += TWIN_TILE_ROWS * columns * depth / MMA_SYNC_PRODUCTS;
    wake(group);
}

static bool is_fenced(const tcc_twin_registers *registers) {
    return !registers || registers->touched_at != twin_at.lane->counts.product_fences;
}

void tcc_twin_multiply(tcc_twin_product *product, int line) {
    my_warpgroup();
    if (!is_fenced(product->sums_registers) || !is_fenced(product->held_registers))
        twin_kernel_fault("missing fence", "multiplies with registers that it touched since tcc_begin_products");
    twin_join_warp(run_product, product, line);
}

static void release_registers(const register_hold *hold) {
    for (int thread = 0; thread < TWIN_WARPGROUP; thread++) {
        hold->registers[thread]->state = hold->tile ? TCC_TWIN_UNPINNED : TCC_TWIN_FREE;
        for (int i = 0; i < hold->columns / 2; i++)
            hold->sums[thread][i] = hold->tile[place_of(thread, i, hold->columns)];
    }
    free(hold->tile);
}

/* One thread's wait covers the whole warpgroup's products, but none of the other threads' own accesses. */
static void retire_products(warpgroup *group, int64_t finished_groups) {
    int kept = 0;
    for (int i = 0; i < group->groups_in_flight.count; i++)
        if (group->groups_in_flight.items[i] >= finished_groups)
            group->groups_in_flight.items[kept++] = group->groups_in_flight.items[i];
    group->groups_in_flight.count = kept;
    twin_clock over = {0};
    twin_learn(&over, twin_stamp_of(group->threads, AGENT_PRODUCTS, group->threads->counts.products - (uint32_t)kept));
    for (int i = 0; i < TWIN_WARPGROUP; i++) twin_clock_join(&group->threads[i].view.clocks[VIEW_KNOWN], &over);
    twin_clock_clear(&over);
}

static void run_wait(twin_warp *warp) {
    warpgroup *group = gather(warp, sizeof(int));
    if (!group) return;
    int64_t finished = (int64_t)twin_at.lane->counts.product_groups - *(const int *)twin_at.lane->brought;
    for (int i = group->holds.count - 1; i >= 0; i--) {
        register_hold *hold = &group->holds.items[i];
        if (hold->last_group >= finished) continue;
        release_registers(hold);
        *hold = group->holds.items[--group->holds.count];
    }
    retire_products(group, finished);
    wake(group);
}

void tcc_twin_await_products(int pending, int line) {
    my_warpgroup();
    twin_join_warp(run_wait, &pending, line);
}

void twin_describe_warpgroups(const twin_block *block, char *message) {
    for (int i = 0; block->warpgroups && i < twin_at.launch->warps / WARPS; i++) {
        const warpgroup *group = &block->warpgroups->all[i];
        if (group->come) twin_append(message, "; only part of warpgroup %d reaches an instruction", i);
        if (group->wanted_registers)
            twin_append(message, "; warpgroup %d has %d registers a thread and wants %d, but the block spares only %d",
                        i, group->registers, group->wanted_registers,
                        block->warpgroups->spare_registers / TWIN_WARPGROUP);
    }
}

void twin_free_warpgroups(twin_block *block) {
    for (int i = 0; block->warpgroups && i < TWIN_MAX_THREADS / TWIN_WARPGROUP; i++) {
        warpgroup *group = &block->warpgroups->all[i];
        for (int j = 0; j < group->holds.count; j++) free(group->holds.items[j].tile);
        free(group->holds.items);
        free(group->groups_in_flight.items);
    }
    free(block->warpgroups);
    block->warpgroups = NULL;
}
