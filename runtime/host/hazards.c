/* Bounds and races between streams; memory.h has the idea. */
#include "runtime/host/kernel/kernel.h"

static bool touches(twin_range range, uintptr_t begin, uintptr_t end) {
    if (end <= range.begin || begin >= twin_range_end(range)) return false;
    if (begin <= range.begin || range.count == 1) return true;
    uintptr_t into_run = (begin - range.begin) % (uintptr_t)range.stride;
    return into_run < (uintptr_t)range.width || begin - into_run + (uintptr_t)range.stride < end;
}

bool twin_ranges_overlap(twin_range a, twin_range b) {
    if (!a.width || !b.width || a.begin >= twin_range_end(b) || b.begin >= twin_range_end(a)) return false;
    twin_range few = a.count < b.count ? a : b, many = a.count < b.count ? b : a;
    for (int64_t run = 0; run < few.count; run++) {
        uintptr_t begin = few.begin + (uintptr_t)(run * few.stride);
        if (touches(many, begin, begin + (uintptr_t)few.width)) return true;
    }
    return false;
}

static bool covers(twin_range outer, twin_range inner) {
    if (outer.count > 1) return !memcmp(&outer, &inner, sizeof outer);
    return outer.begin <= inner.begin && twin_range_end(inner) <= twin_range_end(outer);
}

const char *twin_locate(const twin_op *op, uintptr_t address) {
    static char text[TWIN_MESSAGE_BYTES];
    const tcc_region *nearest = NULL;
    int64_t least = INT64_MAX;
    TCC_FOR_EACH (region, twin_regions(op), op->region_count) {
        int64_t offset = (int64_t)(address - (uintptr_t)region->begin);
        int64_t distance = offset < 0 ? -offset : twin_max(0, offset - region->bytes + 1);
        if (distance < least) least = distance, nearest = region;
    }
    const twin_allocation *allocation = twin_find_allocation(address);
    text[0] = 0;
    if (nearest) {
        twin_append(text, "byte %lld of '%s' (%lld bytes)", (long long)(address - (uintptr_t)nearest->begin),
                    nearest->name, (long long)nearest->bytes);
    } else if (allocation) {
        twin_append(text, "byte %lld of an allocation of %lld", (long long)(address - (uintptr_t)allocation->begin),
                    (long long)allocation->bytes);
    } else {
        twin_append(text, "an address in no allocation");
    }
    return text;
}

void twin_report_race(const twin_op *op, const twin_access *access, const twin_use *earlier, twin_conflict conflict) {
    bool fetched = access->stamp.kind == AGENT_LAUNCH || conflict.stamp.kind == AGENT_LAUNCH;
    twin_fault(
        "race between streams: '%s' on device %d %s %s, and nothing orders it with the %s by '%s' on device %d%s",
        twin_op_name(op), op->stream->device, access->written ? "writes" : "reads", twin_locate(op, conflict.at),
        conflict.written ? "write" : "read", earlier->step, earlier->device,
        fetched ? "; what a kernel fetches must not change while it runs" : "");
}

twin_conflict twin_conflict_with(const twin_use *use, twin_range range, const twin_access *access) {
    const twin_clock *clocks = access->views->clocks;
    twin_conflict conflict = {0};
    if (!(access->written || use->written) || !twin_ranges_overlap(range, use->range) ||
        use->tick <= twin_clock_at(&clocks[access->clock], use->stream))
        return conflict;
    if (use->shadow) {
        twin_check_shadow(use->shadow, range, access, &conflict);
        return conflict;
    }
    conflict.kind = use->tick <= twin_clock_at(&clocks[VIEW_KNOWN], use->stream) ? TWIN_NO_PROXY_FENCE : TWIN_RACE;
    conflict.written = use->written, conflict.at = range.begin > use->range.begin ? range.begin : use->range.begin;
    return conflict;
}

twin_use twin_use_by(const twin_op *op, twin_range range, bool written, struct twin_shadow *shadow) {
    const struct CUstream_st *stream = op->stream;
    return (twin_use){range, written, stream->id, stream->device, stream->tick, twin_op_name(op), shadow};
}

/* An earlier use can be forgotten when whatever would race with it races with the new one. */
void twin_list_use(const twin_op *op, twin_allocation *allocation, twin_range range, bool written,
                   struct twin_shadow *shadow) {
    int kept = 0;
    for (int i = 0; i < allocation->uses.count; i++) {
        const twin_use *old = &allocation->uses.items[i];
        if ((written || !old->written) && covers(range, old->range) &&
            old->tick <= twin_clock_at(&op->stream->clock, old->stream)) {
            twin_release_shadow(old->shadow);
        } else {
            allocation->uses.items[kept++] = *old;
        }
    }
    allocation->uses.count = kept;
    *TWIN_PUSH(allocation->uses) = twin_use_by(op, range, written, shadow);
}

static void check_use(const twin_op *op, const twin_use *use, twin_range range, const twin_access *access) {
    twin_conflict conflict = twin_conflict_with(use, range, access);
    if (conflict.kind) twin_report_race(op, access, use, conflict);
}

static void check_races(const twin_op *op, const twin_allocation *allocation, twin_range range, bool written) {
    const twin_view view = {{[VIEW_KNOWN] = op->stream->clock}};
    const twin_access access = {.written = written, .view_count = 1, .views = &view, .before = &op->stream->clock};
    for (int i = 0; i < allocation->uses.count; i++) check_use(op, &allocation->uses.items[i], range, &access);
    for (const twin_launch *launch = twin_running_launches; launch; launch = launch->next_running)
        for (int i = 0; i < launch->windows.count; i++) {
            twin_use use = twin_use_by_running(launch, &launch->windows.items[i]);
            check_use(op, &use, range, &access);
        }
}

static bool is_declared(const twin_op *op, twin_range range, bool written) {
    TCC_FOR_EACH (region, twin_regions(op), op->region_count)
        if ((region->written || !written) && covers(twin_bytes(region->begin, region->bytes), range)) return true;
    return !op->region_count;
}

bool twin_use_range(const twin_op *op, twin_range range, bool written) {
    if (twin.config.mode == TCC_TWIN_FAST || !range.width || !range.count) return true;
    if (range.count == 1 || range.stride <= range.width) {
        range.width = range.stride = (int64_t)(twin_range_end(range) - range.begin);
        range.count = 1;
    }
    twin_allocation *allocation = twin_find_allocation(range.begin);
    if (!allocation || !covers(twin_bytes(allocation->begin, allocation->bytes), range) ||
        !is_declared(op, range, written))
        return twin_fault("out of bounds: '%s' on device %d %s %lld bytes from %s", twin_op_name(op),
                          op->stream->device, written ? "writes" : "reads",
                          (long long)(twin_range_end(range) - range.begin), twin_locate(op, range.begin));
    if (!twin_can_reach(op->stream->device, allocation))
        return twin_fault("no peer access: '%s' on device %d uses %s, which is on device %d", twin_op_name(op),
                          op->stream->device, twin_locate(op, range.begin), allocation->device);
    if (!twin.ignores_races) check_races(op, allocation, range, written);
    twin_list_use(op, allocation, range, written, NULL);
    return !twin.failed;
}
