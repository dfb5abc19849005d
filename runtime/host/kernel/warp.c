/* What the lanes of a warp do together, and asynchronous copies. */
#include "runtime/host/kernel/kernel.h"

typedef struct {
    uint32_t mine, got;
    int lane;
} shuffle;

static void run_shuffle(twin_warp *warp) {
    for (int i = 0; i < TWIN_WARP; i++) {
        shuffle *to = warp->lanes[i].brought;
        to->got = ((const shuffle *)warp->lanes[to->lane & (TWIN_WARP - 1)].brought)->mine;
    }
}

uint32_t tcc_twin_shuffle(uint32_t x, int lane) {
    shuffle mine = {x, 0, lane};
    twin_join_warp(run_shuffle, &mine, 0);
    return mine.got;
}

static void run_sync(twin_warp *warp) {
    twin_view all = {0};
    twin_release_together(&all, warp->lanes, TWIN_WARP);
    twin_acquire_together(&all, warp->lanes, TWIN_WARP);
    twin_view_clear(&all);
}

void tcc_twin_sync_warp(void) { twin_join_warp(run_sync, NULL, 0); }

typedef struct {
    uint16_t row[8];
    uint32_t *out;
    bool transposed;
} matrix_load;

static void run_matrix_load(twin_warp *warp) {
    for (int i = 0; i < TWIN_WARP; i++) {
        const matrix_load *load = warp->lanes[i].brought;
        int row = i / 4, column = i % 4 * 2;
        for (int matrix = 0; matrix < 4; matrix++) {
            uint32_t pair[2];
            for (int j = 0; j < 2; j++) {
                const matrix_load *holder = warp->lanes[8 * matrix + (load->transposed ? column + j : row)].brought;
                pair[j] = holder->row[load->transposed ? row : column + j];
            }
            load->out[matrix] = pair[0] | pair[1] << 16;
        }
    }
}

void tcc_twin_load_matrices(uint32_t *out, const void *shared_row, int transposed, int line) {
    matrix_load mine = {.transposed = transposed};
    mine.out = out;
    if (tcc_twin_now.watched) shared_row = tcc_twin_touch(shared_row, sizeof mine.row, TCC_TWIN_SHARED_READ);
    memcpy(mine.row, shared_row, sizeof mine.row);
    twin_join_warp(run_matrix_load, &mine, line);
}

typedef struct {
    const uint32_t *in;
    uint32_t row[4];
} matrix_store;

static void run_matrix_store(twin_warp *warp) {
    for (int i = 0; i < TWIN_WARP; i++) {
        matrix_store *store = warp->lanes[i].brought;
        for (int pair = 0; pair < 4; pair++)
            store->row[pair] = ((const matrix_store *)warp->lanes[i % 8 * 4 + pair].brought)->in[i / 8];
    }
}

void tcc_twin_store_matrices(void *shared_row, const uint32_t *in, int line) {
    matrix_store mine = {.in = in};
    twin_need_arch(90, "stmatrix");
    twin_join_warp(run_matrix_store, &mine, line);
    if (tcc_twin_now.watched) shared_row = tcc_twin_touch(shared_row, sizeof mine.row, TCC_TWIN_SHARED_WRITE);
    memcpy(shared_row, mine.row, sizeof mine.row);
}

typedef struct {
    float *d;
    uint32_t words[6]; /* four of a, two of b */
    bool is_bf16;
} fragments;

static inline float element(const fragments *lane, int word, int half) {
    uint32_t bits = lane->words[word] >> 16 * half & 0xffffu;
    return lane->is_bf16 ? __uint_as_float(bits << 16) : tcc_soft_from_f16(bits);
}

static void run_mma(twin_warp *warp) {
    float a[16][16], b[16][8], d[16][8] = {{0}};
    twin_counters(twin_at.launch->op)->mma_instructions++;
    for (int i = 0; i < TWIN_WARP; i++) {
        int group = i / 4, pair = i % 4 * 2;
        for (int half = 0; half < 2; half++) {
            for (int word = 0; word < 4; word++)
                a[group + word % 2 * 8][pair + half + word / 2 * 8] = element(warp->lanes[i].brought, word, half);
            for (int word = 0; word < 2; word++)
                b[pair + half + word * 8][group] = element(warp->lanes[i].brought, 4 + word, half);
        }
    }
    for (int k = 0; k < 16; k++) /* outermost, so that no sum waits for the one before */
        for (int m = 0; m < 16; m++)
            for (int n = 0; n < 8; n++) d[m][n] += a[m][k] * b[k][n];
    for (int i = 0; i < TWIN_WARP; i++)
        for (int j = 0; j < 4; j++)
            ((fragments *)warp->lanes[i].brought)->d[j] += d[i / 4 + j / 2 * 8][i % 4 * 2 + j % 2];
}

void tcc_twin_mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1, int is_bf16, int line) {
    fragments mine = {NULL, {a[0], a[1], a[2], a[3], b0, b1}, is_bf16};
    mine.d = d;
    twin_join_warp(run_mma, &mine, line);
}

void tcc_twin_copy_async(void *shared, const void *from, int bytes) {
    from = twin_plain(from);
    if (tcc_twin_now.watched) {
        twin_access read = twin_access_by(AGENT_COPIES, twin_at.lane->counts.copy_groups + 1, false, VIEW_KNOWN),
                    write = read;
        write.written = true;
        if (bytes) twin_touch_global((uintptr_t)from, bytes, TWIN_CHUNK, &read);
        shared = twin_touch_shared(shared, TWIN_CHUNK, &write);
    }
    memset(shared, 0, TWIN_CHUNK);
    if (bytes) memcpy(shared, from, (size_t)bytes);
}

void tcc_twin_commit_copies(void) { twin_at.lane->counts.copy_groups++; }

void tcc_twin_await_copies(int pending) {
    twin_lane *lane = twin_at.lane;
    if (lane->counts.copy_groups <= lane->counts.copy_groups_done + (uint32_t)pending) return;
    lane->counts.copy_groups_done = lane->counts.copy_groups - (uint32_t)pending;
    twin_learn(&lane->view.clocks[VIEW_KNOWN], twin_stamp_of(lane, AGENT_COPIES, lane->counts.copy_groups_done));
}
