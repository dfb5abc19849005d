/* Hopper's copy engine (TMA), and its tensor maps. A copy moves its data when it is issued. */
#include "runtime/host/kernel/kernel.h"

enum { DIMS = 4, MAX_BOX_ROWS = 256, SWIZZLE_BYTES = 1024, MAP_ALIGNMENT = 64 };

/* What the twin keeps in a tcc_tensor_map. */
typedef struct {
    char *address;
    tcc_tensor_shape shape;
    uint64_t seal;
} tensor_map;

static uint64_t seal_of(const tensor_map *map) {
    uint64_t words[offsetof(tensor_map, seal) / sizeof(uint64_t)], seal = 1;
    memcpy(words, map, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) seal = (seal ^ words[i]) * 0x100000001b3;
    return seal;
}

static const char *fault_in_shape(const void *address, const tcc_tensor_shape *shape) {
    int size = shape->element_bytes;
    if (!address || (uintptr_t)address % TWIN_CHUNK) return "its address must be a multiple of 16";
    if (size != 1 && size != 2 && size != 4) return "its elements must have 1, 2 or 4 bytes";
    if (shape->box_rows < 8 || shape->box_rows > MAX_BOX_ROWS || shape->box_rows % 8)
        return "a box's rows must be a multiple of 8, up to 256";
    for (int dim = 0; dim < DIMS; dim++)
        if (shape->sizes[dim] < 1 || shape->sizes[dim] > INT64_C(1) << 32) return "its sizes must be from 1 to 2^32";
    for (int dim = 1; dim < DIMS; dim++) {
        int64_t stride = shape->strides[dim - 1];
        if (stride < 0 || stride >= INT64_C(1) << 40 || stride % TWIN_CHUNK)
            return "its strides must be multiples of 16, below 2^40";
        if (shape->sizes[dim] > 1 && stride < shape->sizes[0] * size) return "its rows must not overlap";
    }
    return NULL;
}

bool tcc_platform_encode_map(tcc_tensor_map *map, const void *address, const tcc_tensor_shape *shape) {
    TWIN_CALL(false);
    const char *fault = fault_in_shape(address, shape);
    if ((uintptr_t)(void *)map % MAP_ALIGNMENT) fault = "it must lie at a multiple of 64";
    if (twin.config.arch < 90) fault = "it needs sm_90";
    if (fault) return twin_refuse(false, "no such tensor map: %s", fault);
    tensor_map encoded = {(char *)address, *shape, 0};
    encoded.seal = seal_of(&encoded);
    memset(map, 0, sizeof *map);
    memcpy(map, &encoded, sizeof encoded);
    return true;
}

/* The host's compiler copies a parameter that a GPU would read in place, so the map is known by its contents. */
static tensor_map open_map(const tcc_tensor_map *given) {
    const twin_launch *launch = twin_at.launch;
    bool found = false;
    given = twin_plain(given);
    for (size_t at = 0; !found && at + sizeof *given <= (size_t)launch->work->parameter_bytes; at += sizeof *given)
        found = !memcmp(launch->parameter_block + at, given, sizeof *given);
    if (!found || twin_find_allocation((uintptr_t)given))
        twin_kernel_fault("illegal instruction", "uses a tensor map that is not one of the launch's parameters");
    tensor_map map;
    memcpy(&map, given, sizeof map);
    map.address = twin_plain(map.address);
    if (map.seal != seal_of(&map)) twin_kernel_fault("illegal instruction", "uses a tensor map that was not encoded");
    return map;
}

/* The part of a box that lies in its tensor: rows from `top` to `bottom`, and in each the bytes from `left` to `right`.
 */
typedef struct {
    uintptr_t corner;
    int64_t stride;
    int bytes, top, bottom, left, right;
} box;

static int clipped(int64_t x, int most) { return (int)twin_max(0, twin_min(x, most)); }

static box open_box(const tcc_tensor_map *given, const int *corner) {
    twin_need_arch(90, "the copy engine");
    tensor_map map = open_map(given);
    const tcc_tensor_shape *shape = &map.shape;
    int64_t offset = (int64_t)corner[0] * shape->element_bytes;
    if (offset % TWIN_CHUNK)
        twin_kernel_fault("misaligned access", "starts a box at column %d, which is no multiple of 16 bytes",
                          corner[0]);
    box b = {.stride = shape->strides[0], .bytes = shape->box_rows * TCC_BOX_ROW_BYTES};

    b.left = clipped(-offset, TCC_BOX_ROW_BYTES);
    b.right = clipped(shape->sizes[0] * shape->element_bytes - offset, TCC_BOX_ROW_BYTES);
    b.top = clipped(-(int64_t)corner[1], shape->box_rows);
    b.bottom = b.left < b.right ? clipped(shape->sizes[1] - corner[1], shape->box_rows) : 0;
    b.corner = (uintptr_t)map.address + (uintptr_t)offset;
    for (int dim = 1; dim < DIMS; dim++) {
        b.corner += (uintptr_t)corner[dim] * (uintptr_t)shape->strides[dim - 1];
        if (dim > 1 && (corner[dim] < 0 || corner[dim] >= shape->sizes[dim])) b.bottom = 0;
    }
    return b;
}

static void move_box(const box *b, char *in_shared, twin_access *access) {
    bool stores = access->written;
    for (int row = b->top; row < b->bottom; row++) {
        uintptr_t start = b->corner + (uintptr_t)(row * b->stride);
        if (tcc_twin_now.watched) twin_touch_bulk(start + (uintptr_t)b->left, b->right - b->left, access);
        for (int byte = b->left; byte < b->right; byte += TWIN_CHUNK) {
            char *shared = in_shared + (row * TCC_BOX_ROW_BYTES + (byte ^ row % 8 * TWIN_CHUNK));
            char *global = (char *)start + byte; /* NOLINT(performance-no-int-to-ptr) */
            if (byte + TWIN_CHUNK <= b->right) {
                memcpy(stores ? global : shared, stores ? shared : global, TWIN_CHUNK);
            } else {
                memcpy(shared, global, (size_t)(b->right - byte)); /* only a load ends within a chunk */
            }
        }
    }
}

/* Gives the destination, and the access that reads the source. */
static char *start_load(uint32_t at, int bytes, int alignment, uint32_t barrier, twin_access *read) {
    twin_access write = twin_access_by(AGENT_LOADS, 0, true, VIEW_ASYNC_SHARED);
    *read = twin_access_by(AGENT_LOADS, 0, false, VIEW_ASYNC_GLOBAL);
    read->stamp = write.stamp = twin_count_on_barrier(barrier, bytes);
    return twin_shared_at(twin_at.block, at, bytes, alignment, &write);
}

void tcc_twin_load_box(uint32_t at, const tcc_tensor_map *map, const int *corner, uint32_t barrier) {
    box b = open_box(map, corner);
    twin_access read;
    char *shared = start_load(at, b.bytes, SWIZZLE_BYTES, barrier, &read);
    memset(shared, 0, (size_t)b.bytes);
    move_box(&b, shared, &read);
}

void tcc_twin_load_bulk(uint32_t at, const void *from, int bytes, uint32_t barrier) {
    twin_need_arch(90, "the copy engine");
    from = twin_plain(from);
    if (bytes <= 0 || ((uintptr_t)from | (uintptr_t)bytes) % TWIN_CHUNK)
        twin_kernel_fault("misaligned access", "copies %d bytes from %s, not in multiples of 16", bytes,
                          twin_locate(twin_at.launch->op, (uintptr_t)from));
    twin_access read;
    char *shared = start_load(at, bytes, TWIN_CHUNK, barrier, &read);
    if (tcc_twin_now.watched) twin_touch_bulk((uintptr_t)from, bytes, &read);
    memcpy(shared, from, (size_t)bytes);
}

/* An H100 is reported to clip a store's rows only at multiples of 16 bytes (triton-lang/triton#11583). */
void tcc_twin_store_box(uint32_t at, const tcc_tensor_map *map, const int *corner) {
    box b = open_box(map, corner);
    for (int dim = 0; dim < DIMS; dim++)
        if (corner[dim] < 0) twin_kernel_fault("illegal instruction", "stores a box that starts before its tensor");
    b.right = (b.right + TWIN_CHUNK - 1) / TWIN_CHUNK * TWIN_CHUNK;
    uint32_t tick = ++twin_at.lane->counts.stores;
    twin_access read = twin_access_by(AGENT_STORE_READS, tick, false, VIEW_ASYNC_SHARED);
    twin_access write = twin_access_by(AGENT_STORE_WRITES, tick, true, VIEW_ASYNC_GLOBAL);
    move_box(&b, twin_shared_at(twin_at.block, at, b.bytes, SWIZZLE_BYTES, &read), &write);
}

/* What is done is known to the copy engine at once, and to ordinary accesses and flags after a fence. */
void tcc_twin_await_stores(int pending, int only_read) {
    twin_lane *lane = twin_at.lane;
    uint32_t over = (uint32_t)twin_max(0, (int64_t)lane->counts.stores - pending);
    twin_learn(&lane->view.clocks[VIEW_KNOWN], twin_stamp_of(lane, AGENT_STORE_READS, over));
    if (only_read) return;
    lane->counts.stores_done = over;
    twin_learn(&lane->view.clocks[VIEW_ASYNC_GLOBAL], twin_stamp_of(lane, AGENT_STORE_WRITES, over));
}
