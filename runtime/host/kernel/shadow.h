/* Who last wrote each byte that a launch touched, and who has read it since. One cell serves a chunk of 16 bytes, until
 * a smaller access splits it. */
#ifndef TCC_HOST_SHADOW_H
#define TCC_HOST_SHADOW_H

#include "runtime/host/kernel/order.h"
#include "runtime/host/memory.h"

enum { TWIN_CHUNK = 16, TWIN_SECTOR = 32, TWIN_PAGE = 4096, TWIN_RECENT_RECORDS = 64 };

/* Lists of records, by their heads. 0 is the empty list. */
typedef struct {
    uint32_t writes, reads;
} twin_cell;

typedef struct {
    uint32_t number, tick, earlier;
    uint16_t kind, atomic;
} twin_record;

/* What the cells of one memory refer to. */
typedef struct {
    twin_launch_name launch;
    TWIN_LIST(twin_record) records;
    TWIN_LIST(twin_cell) split;
    uint32_t recent[TWIN_RECENT_RECORDS];
} twin_history;

typedef struct {
    twin_stamp stamp;
    bool written, atomic;
    bool cached;           /* it may miss other blocks' writes, ordered or not */
    twin_view_clock clock; /* VIEW_KNOWN, or its proxy's */
    uint32_t thread;       /* its own accesses need no clock, except through a proxy */
    int view_count;        /* a product is issued by many threads, and each must know */
    const twin_view *views;
    const twin_clock *before; /* what was over when its operation began, through every proxy */
    /* The last cell of one history that it changed. The next is usually the same. */
    const twin_history *changed_in;
    twin_cell changed_from, changed_to;
} twin_access;

typedef enum { TWIN_NO_CONFLICT, TWIN_RACE, TWIN_NO_PROXY_FENCE, TWIN_STALE } twin_conflict_kind;

typedef struct {
    twin_conflict_kind kind;
    bool written; /* by the earlier access */
    twin_stamp stamp;
    uintptr_t at;
} twin_conflict;

/* history.c. Byte `at` is in cell at / 16. */
void twin_start_history(twin_history *history, twin_launch_name launch);
void twin_free_history(twin_history *history);
/* Checks an access by the history's own launch, and records it. False, with `conflict` set, if it may not happen. */
bool twin_record_access(twin_history *history, twin_cell *cells, uintptr_t at, int bytes, twin_access *access,
                        twin_conflict *conflict);
/* Only checks one from outside the launch. */
bool twin_check_history(const twin_history *history, const twin_cell *cells, uintptr_t at, int bytes,
                        const twin_access *access, twin_conflict *conflict);
/* A bit for each byte of the chunk that has been written, or read. */
uint32_t twin_touched_bytes(const twin_history *history, twin_cell chunk, bool written);

/* shadow.c: global memory. A launch that signals leaves its shadow with its uses, since others may know it in part. */
struct twin_shadow *twin_new_shadow(twin_launch_name launch);
/* For bytes within one page. Gives their place among the bytes of the pages touched, or -1 for a conflict. */
int64_t twin_shadow_access(struct twin_shadow *shadow, uintptr_t address, int bytes, twin_access *access,
                           twin_conflict *conflict);
bool twin_check_shadow(const struct twin_shadow *shadow, twin_range range, const twin_access *access,
                       twin_conflict *conflict);
/* Lists the launch's uses with their allocations. */
void twin_publish_uses(const twin_op *op, struct twin_shadow *shadow, bool keep_shadow);
/* What fenced threads have given to the word of their atomics. */
twin_clock *twin_word_clock(struct twin_shadow *shadow, uintptr_t word);

/* hazards.c: an access against another operation's use. Its first view stands for all. */
twin_conflict twin_conflict_with(const twin_use *use, twin_range range, const twin_access *access);
void twin_report_race(const twin_op *op, const twin_access *access, const twin_use *earlier, twin_conflict conflict);

#endif
