/* What a launch costs in memory. The nth access of one size to one buffer by each lane of a warp, since the lanes last
 * met, makes one request; that gives sectors and bank conflicts. Each warp's requests are kept, and at the end replayed
 * in the order of a GPU (resident blocks in waves, their warps in step) through a cache of half of L2. */
#include "runtime/host/kernel/kernel.h"

enum { BANKS = 32 };

typedef struct {
    int window, bytes;
    bool written;
} request_kind;

typedef struct {
    request_kind kind;
    uint32_t lanes;
    uint64_t places[TWIN_WARP];
} request;

typedef struct {
    request_kind kind;
    int made[TWIN_WARP];
    TWIN_LIST(int) requests;
} request_series;

typedef struct {
    uint32_t sector : 30, written : 1, ends_request : 1;
    uint32_t mask; /* of its bytes */
} sector_use;

typedef TWIN_LIST(sector_use) warp_trace;

struct twin_traffic {
    int warps; /* in a block */
    int64_t trace_count;
    warp_trace *traces;
    uint32_t sector_count;
};

/* Of the running warp. */
static TWIN_LIST(request) requests;
static TWIN_LIST(request_series) series;
static int series_in_use;

struct twin_traffic *twin_new_traffic(const twin_launch *launch) {
    struct twin_traffic *traffic = twin_zeroed(sizeof *traffic);
    traffic->warps = (launch->threads + TWIN_WARP - 1) / TWIN_WARP;
    traffic->trace_count = launch->blocks * traffic->warps;
    traffic->traces = twin_zeroed(sizeof(warp_trace) * (size_t)traffic->trace_count);
    return traffic;
}

void twin_free_traffic(struct twin_traffic *traffic) {
    if (!traffic) return;
    for (int64_t i = 0; i < traffic->trace_count; i++) free(traffic->traces[i].items);
    free(traffic->traces);
    free(traffic);
}

static request_series *series_of(request_kind kind) {
    for (int i = 0; i < series_in_use; i++) {
        request_series *one = &series.items[i];
        if (one->kind.window == kind.window && one->kind.bytes == kind.bytes && one->kind.written == kind.written)
            return one;
    }
    if (series_in_use == series.count) *TWIN_PUSH(series) = (request_series){0};
    request_series *fresh = &series.items[series_in_use++];
    fresh->kind = kind, fresh->requests.count = 0;
    memset(fresh->made, 0, sizeof fresh->made);
    return fresh;
}

void twin_log_access(int window, uint64_t place, int bytes, bool written) {
    int lane = twin_at.lane->index % TWIN_WARP;
    request_series *one = series_of((request_kind){window, bytes, written});
    if (one->made[lane] == one->requests.count) {
        *TWIN_PUSH(one->requests) = requests.count;
        request *fresh = TWIN_PUSH(requests);
        fresh->kind = one->kind, fresh->lanes = 0;
    }
    request *joined = &requests.items[one->requests.items[one->made[lane]++]];
    joined->lanes |= 1u << lane;
    joined->places[lane] = place;
}

/* Each 128 bytes of the copy engine's make a request. */
void twin_log_bulk(uint64_t place, int bytes, bool written) {
    struct twin_traffic *traffic = twin_at.launch->traffic;
    tcc_twin_counters *counters = twin_counters(twin_at.launch->op);
    warp_trace *trace = &traffic->traces[twin_at.block->index * traffic->warps + twin_at.lane->index / TWIN_WARP];
    for (uint64_t end = place + (uint64_t)bytes, next; place < end; place = next) {
        uint32_t sector = (uint32_t)(place / TWIN_SECTOR);
        next = (uint64_t)twin_min((int64_t)end, ((int64_t)sector + 1) * TWIN_SECTOR);
        uint32_t mask = (uint32_t)(((UINT64_C(1) << (next - place)) - 1) << place % TWIN_SECTOR);
        *TWIN_PUSH(*trace) = (sector_use){sector, written, next == end || next % 128 == 0, mask};
        if (sector >= traffic->sector_count) traffic->sector_count = sector + 1;
        counters->sector_bytes += TWIN_SECTOR;
    }
    counters->bytes_requested += bytes;
}

/* The hardware serves 128 bytes' worth of lanes at a time, in as many passes as one bank has distinct words. */
static int bank_conflicts(const request *r) {
    int lanes_at_once = r->kind.bytes <= 4 ? TWIN_WARP : BANKS * 4 / r->kind.bytes, conflicts = 0;
    for (int first = 0; first < TWIN_WARP; first += lanes_at_once) {
        uint64_t words[BANKS][TWIN_WARP];
        int counts[BANKS] = {0}, passes = 1;
        for (int lane = first; lane < first + lanes_at_once; lane++) {
            if (!(r->lanes >> lane & 1)) continue;
            uint64_t word = r->places[lane] / 4, bank = word % BANKS;
            int i = 0;
            while (i < counts[bank] && words[bank][i] != word) i++;
            if (i == counts[bank]) words[bank][counts[bank]++] = word;
            if (counts[bank] > passes) passes = counts[bank];
        }
        conflicts += passes - 1;
    }
    return conflicts;
}

static void trace_request(const twin_launch *launch, warp_trace *trace, const request *r) {
    int first = trace->count, bytes = 0;
    for (int lane = 0; lane < TWIN_WARP; lane++) {
        if (!(r->lanes >> lane & 1)) continue;
        uint32_t sector = (uint32_t)(r->places[lane] / TWIN_SECTOR);
        int i = trace->count - 1;
        while (i >= first && trace->items[i].sector != sector) i--;
        if (i < first) {
            i = trace->count;
            *TWIN_PUSH(*trace) = (sector_use){sector, r->kind.written, false, 0};
            if (sector >= launch->traffic->sector_count) launch->traffic->sector_count = sector + 1;
        }
        uint32_t mask = ((1u << r->kind.bytes) - 1) << r->places[lane] % TWIN_SECTOR;
        if (!(trace->items[i].mask & mask)) bytes += r->kind.bytes;
        trace->items[i].mask |= mask;
    }
    trace->items[trace->count - 1].ends_request = true;
    if (!r->kind.written && bytes == r->kind.bytes) return; /* a broadcast */
    twin_counters(launch->op)->bytes_requested += bytes;
    twin_counters(launch->op)->sector_bytes += (int64_t)(trace->count - first) * TWIN_SECTOR;
}

void twin_count_requests(twin_launch *launch, const twin_block *block, int warp) {
    tcc_twin_counters *counters = twin_counters(launch->op);
    for (int i = 0; i < requests.count; i++) {
        const request *r = &requests.items[i];
        if (r->kind.window >= 0) {
            trace_request(launch, &launch->traffic->traces[block->index * launch->traffic->warps + warp], r);
        } else {
            counters->shared_requests++;
            counters->bank_conflicts += bank_conflicts(r);
        }
    }
    requests.count = series_in_use = 0;
}

/* Sectors, in a ring by their last use, with line 0 as its head. */
typedef struct {
    uint32_t newer, older, read_mask;
    bool present;
} cache_line;

typedef struct {
    cache_line *lines;
    int64_t room;
} cache;

static void unlink_line(cache *c, uint32_t i) {
    c->lines[c->lines[i].newer].older = c->lines[i].older;
    c->lines[c->lines[i].older].newer = c->lines[i].newer;
}

static int bytes_moved(cache *c, sector_use use) {
    uint32_t i = use.sector + 1u;
    cache_line *head = c->lines, *line = &c->lines[i];
    if (line->present) {
        unlink_line(c, i);
    } else if (c->room-- <= 0) {
        uint32_t oldest = head->newer;
        unlink_line(c, oldest);
        c->lines[oldest] = (cache_line){0};
    }
    line->present = true, line->newer = 0, line->older = head->older;
    head->older = c->lines[head->older].newer = i;
    if (use.written) return __builtin_popcount(use.mask);
    int missed = __builtin_popcount(use.mask & ~line->read_mask);
    line->read_mask |= use.mask;
    return missed;
}

static int64_t replay_wave(cache *c, const warp_trace *traces, int64_t count) {
    int *done = twin_zeroed(sizeof(int) * (size_t)count);
    int64_t bytes = 0;
    for (bool any = true; any;) {
        any = false;
        for (int64_t warp = 0; warp < count; warp++)
            while (done[warp] < traces[warp].count) {
                sector_use use = traces[warp].items[done[warp]++];
                bytes += bytes_moved(c, use);
                any = true;
                if (use.ends_request) break;
            }
    }
    free(done);
    return bytes;
}

int64_t twin_memory_bytes(const twin_launch *launch) {
    const struct twin_traffic *traffic = launch->traffic;
    const tcc_twin_config *config = &twin.config;
    int64_t wave = twin_blocks_per_sm(launch->work) * config->sms * traffic->warps, bytes = 0;
    cache c = {twin_zeroed(sizeof(cache_line) * (traffic->sector_count + 1)),
               twin_max(1, config->l2_bytes / 2 / TWIN_SECTOR)};
    for (int64_t first = 0; first < traffic->trace_count; first += wave)
        bytes += replay_wave(&c, traffic->traces + first, twin_min(wave, traffic->trace_count - first));
    free(c.lines);
    return bytes;
}
