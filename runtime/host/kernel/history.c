/* Cells and records, of shared and of global memory. Records never change, so cells share them. */
#include "runtime/host/kernel/shadow.h"

/* In a chunk's `writes`: its `reads` is where its bytes' cells begin. */
#define SPLIT UINT32_MAX

void twin_start_history(twin_history *history, twin_launch_name launch) {
    history->launch = launch;
    history->records.count = history->split.count = 0;
    *TWIN_PUSH(history->records) = (twin_record){0};
    memset(history->recent, 0, sizeof history->recent);
}

void twin_free_history(twin_history *history) {
    TWIN_CLEAR(history->records);
    TWIN_CLEAR(history->split);
}

static bool same_cell(twin_cell a, twin_cell b) { return a.writes == b.writes && a.reads == b.reads; }

static bool all_know(const twin_history *history, const twin_access *access, twin_view_clock clock, twin_stamp stamp) {
    for (int i = 0; i < access->view_count; i++)
        if (!twin_knows(&access->views[i].clocks[clock], &history->launch, stamp)) return false;
    return true;
}

static twin_conflict_kind judge(const twin_history *history, const twin_access *access, twin_stamp stamp, bool within) {
    bool is_own = within && stamp.kind == AGENT_THREAD && stamp.number == access->thread;
    bool is_async = within && stamp.kind >= AGENT_STORE_READS;
    if (!within && twin_knows(access->before, &history->launch, stamp)) return TWIN_NO_CONFLICT;
    if (access->clock != VIEW_KNOWN && all_know(history, access, access->clock, stamp)) return TWIN_NO_CONFLICT;
    if (!is_own && !all_know(history, access, VIEW_KNOWN, stamp)) return TWIN_RACE;
    if (access->clock != VIEW_KNOWN && !is_async) return TWIN_NO_PROXY_FENCE;
    uint32_t threads = (uint32_t)history->launch.threads;
    if (within && access->cached && !is_own && stamp.number / threads != access->thread / threads) return TWIN_STALE;
    return TWIN_NO_CONFLICT;
}

static bool check_cell(const twin_history *history, twin_cell cell, const twin_access *access, bool within,
                       twin_conflict *conflict) {
    for (int written = 1; written >= !access->written; written--)
        for (uint32_t i = written ? cell.writes : cell.reads; i; i = history->records.items[i].earlier) {
            const twin_record *record = &history->records.items[i];
            if (within && record->atomic && access->atomic) continue;
            twin_stamp stamp = {record->number, record->tick, record->kind};
            twin_conflict_kind kind = judge(history, access, stamp, within);
            if (!kind) continue;
            *conflict = (twin_conflict){kind, written, stamp, 0};
            return false;
        }
    return true;
}

static uint32_t add_record(twin_history *history, const twin_access *access, uint32_t earlier) {
    twin_record record = {access->stamp.number, access->stamp.tick, earlier, access->stamp.kind, access->atomic};
    uint32_t *recent = &history->recent[(earlier + record.kind) % TWIN_RECENT_RECORDS];
    if (memcmp(&history->records.items[*recent], &record, sizeof record) != 0) {
        *recent = (uint32_t)history->records.count;
        *TWIN_PUSH(history->records) = record;
    }
    return *recent;
}

/* A write stands for all that came before it. An atomic, or an agent's next read, stands only for the last of its kind.
 */
static twin_cell changed(twin_history *history, twin_cell cell, const twin_access *access) {
    if (access->written && !access->atomic) return (twin_cell){add_record(history, access, 0), 0};
    uint32_t *list = access->atomic ? &cell.writes : &cell.reads;
    const twin_record *head = &history->records.items[*list];
    bool replaces =
        access->atomic ? head->atomic : head->kind == access->stamp.kind && head->number == access->stamp.number;
    *list = add_record(history, access, replaces ? head->earlier : *list);
    return cell;
}

static bool record_in_cell(twin_history *history, twin_cell *cell, twin_access *access, twin_conflict *conflict) {
    if (access->changed_in != history || !same_cell(*cell, access->changed_from)) {
        if (!check_cell(history, *cell, access, true, conflict)) return false;
        access->changed_in = history, access->changed_from = *cell,
        access->changed_to = changed(history, *cell, access);
    }
    *cell = access->changed_to;
    return true;
}

static void split(twin_history *history, twin_cell *chunk) {
    uint32_t first = (uint32_t)history->split.count;
    for (int i = 0; i < TWIN_CHUNK; i++) *TWIN_PUSH(history->split) = *chunk;
    *chunk = (twin_cell){SPLIT, first};
}

bool twin_record_access(twin_history *history, twin_cell *cells, uintptr_t at, int bytes, twin_access *access,
                        twin_conflict *conflict) {
    for (uintptr_t end = at + (uintptr_t)bytes; at < end;) {
        twin_cell *chunk = &cells[at / TWIN_CHUNK];
        if (chunk->writes != SPLIT && (at % TWIN_CHUNK || end - at < TWIN_CHUNK)) split(history, chunk);
        bool whole = chunk->writes != SPLIT;
        if (!record_in_cell(history, whole ? chunk : &history->split.items[chunk->reads + at % TWIN_CHUNK], access,
                            conflict)) {
            conflict->at = at;
            return false;
        }
        at += whole ? TWIN_CHUNK : 1;
    }
    return true;
}

bool twin_check_history(const twin_history *history, const twin_cell *cells, uintptr_t at, int bytes,
                        const twin_access *access, twin_conflict *conflict) {
    twin_cell passed = {0};
    for (uintptr_t end = at + (uintptr_t)bytes; at < end;) {
        twin_cell chunk = cells[at / TWIN_CHUNK];
        twin_cell cell = chunk.writes == SPLIT ? history->split.items[chunk.reads + at % TWIN_CHUNK] : chunk;
        if (!same_cell(cell, passed) && !check_cell(history, cell, access, false, conflict)) {
            conflict->at = at;
            return false;
        }
        passed = cell;
        at += chunk.writes == SPLIT ? 1 : TWIN_CHUNK - at % TWIN_CHUNK;
    }
    return true;
}

uint32_t twin_touched_bytes(const twin_history *history, twin_cell chunk, bool written) {
    if (chunk.writes != SPLIT) return (written ? chunk.writes : chunk.reads) ? (1u << TWIN_CHUNK) - 1 : 0;
    uint32_t bytes = 0;
    for (uint32_t i = 0; i < TWIN_CHUNK; i++) {
        twin_cell cell = history->split.items[chunk.reads + i];
        bytes |= (uint32_t)((written ? cell.writes : cell.reads) != 0) << i;
    }
    return bytes;
}
