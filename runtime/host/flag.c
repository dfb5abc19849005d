/* What a flag tells the thread that waits for it: the clocks of its writes up to the first that ends the wait. Later
 * ones may have come too, but need not have. */
#include "runtime/host/memory.h"

enum { MOST_UNREAD_WRITES = 1 << 14 };

typedef struct {
    uint32_t value;
    twin_clock clock;
} flag_write;

struct twin_flag {
    const uint32_t *word;
    flag_write read; /* all that some wait has needed, as one */
    TWIN_LIST(flag_write) unread;
};

static void read_writes(struct twin_flag *flag, int count) {
    if (!count) return;
    for (int i = 0; i < count; i++) {
        flag->read.value = flag->unread.items[i].value;
        twin_clock_join(&flag->read.clock, &flag->unread.items[i].clock);
        twin_clock_clear(&flag->unread.items[i].clock);
    }
    flag->unread.count -= count;
    memmove(flag->unread.items, flag->unread.items + count, sizeof(flag_write) * (size_t)flag->unread.count);
}

static struct twin_flag *find_flag(const uint32_t *word) {
    twin_allocation *allocation = twin_find_allocation((uintptr_t)word);
    if (!allocation || twin.config.mode == TCC_TWIN_FAST) return NULL;
    int i = 0;
    while (i < allocation->flags.count && allocation->flags.items[i].word != word) i++;
    if (i == allocation->flags.count) *TWIN_PUSH(allocation->flags) = (struct twin_flag){.word = word};
    struct twin_flag *flag = &allocation->flags.items[i];
    /* A memset, an ordinary store or another process may have changed it. */
    uint32_t value = __atomic_load_n(word, __ATOMIC_ACQUIRE);
    const flag_write *last = flag->unread.count ? &flag->unread.items[flag->unread.count - 1] : &flag->read;
    if (last->value != value || flag->unread.count == MOST_UNREAD_WRITES) {
        read_writes(flag, flag->unread.count);
        flag->read.value = value;
    }
    return flag;
}

void twin_set_flag(uint32_t *word, uint32_t value, bool adds, const twin_clock *clock) {
    struct twin_flag *flag = find_flag(word);
    twin.flag_writes++;
    if (adds) {
        __atomic_fetch_add(word, value, __ATOMIC_RELEASE);
    } else {
        __atomic_store_n(word, value, __ATOMIC_RELEASE);
    }
    if (!flag) return;
    flag_write *write = TWIN_PUSH(flag->unread);
    *write = (flag_write){.value = __atomic_load_n(word, __ATOMIC_RELAXED)};
    twin_clock_copy(&write->clock, clock);
}

void twin_read_flag(const uint32_t *word, uint32_t epoch, twin_clock *into) {
    struct twin_flag *flag = find_flag(word);
    if (!flag) return;
    int needed = 0;
    for (uint32_t value = flag->read.value; !twin_has_reached(value, epoch) && needed < flag->unread.count; needed++)
        value = flag->unread.items[needed].value;
    read_writes(flag, needed);
    twin_clock_join(into, &flag->read.clock);
}

void twin_forget_flags(twin_allocation *allocation) {
    for (int i = 0; i < allocation->flags.count; i++) {
        struct twin_flag *flag = &allocation->flags.items[i];
        read_writes(flag, flag->unread.count);
        twin_clock_clear(&flag->read.clock);
        free(flag->unread.items);
    }
    TWIN_CLEAR(allocation->flags);
}
