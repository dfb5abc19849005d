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
    for (const tcc_region *region = twin_regions(op); region < twin_regions(op) + op->region_count; region++) {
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

bool twin_report_race(const twin_op *op, uintptr_t address, bool written, const twin_use *earlier) {
    if (twin.ignores_races) return true;
    return twin_fault(
        "race between streams: '%s' on device %d %s %s, and nothing orders it with the %s by '%s' on device %d",
        twin_op_name(op), op->stream->device, written ? "writes" : "reads", twin_locate(op, address),
        earlier->written ? "write" : "read", earlier->step, earlier->device);
}

static bool is_over(const twin_op *op, const twin_use *use) {
    return use->tick <= twin_clock_at(&op->stream->clock, use->stream);
}

/* An earlier use can be forgotten when whatever would race with it races with the new one. */
bool twin_list_use(const twin_op *op, twin_allocation *allocation, twin_range range, bool written) {
    const struct CUstream_st *stream = op->stream;
    twin_use use = {range, written, stream->id, stream->device, stream->clock.ticks[stream->id], twin_op_name(op)};
    int kept = 0;
    for (int i = 0; i < allocation->uses.count; i++) {
        const twin_use *old = &allocation->uses.items[i];
        if ((written || !old->written) && is_over(op, old) && covers(range, old->range)) continue;
        allocation->uses.items[kept++] = *old;
    }
    allocation->uses.count = kept;
    *TWIN_PUSH(allocation->uses) = use;
    return twin_check_running_kernels(op, &use);
}

static bool is_declared(const twin_op *op, twin_range range, bool written) {
    for (const tcc_region *region = twin_regions(op); region < twin_regions(op) + op->region_count; region++)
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
    for (int i = 0; i < allocation->uses.count; i++) {
        const twin_use *old = &allocation->uses.items[i];
        if ((written || old->written) && !is_over(op, old) && twin_ranges_overlap(range, old->range))
            return twin_report_race(op, range.begin > old->range.begin ? range.begin : old->range.begin, written, old);
    }
    return twin_list_use(op, allocation, range, written);
}
