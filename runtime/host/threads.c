/* Host threads, and the choice of what moves next. A waiting thread picks at random a stream that can advance, or a
 * rank that can go on. When there is neither, the wait with the nearest deadline times out at once; if no wait has
 * one, that is a deadlock. */
#include "runtime/host/stream.h"

#include <time.h>

enum { UNSEEN_THREAD_PATIENCE_MS = 60000, POLL_NS = 200000, FEW_RANKS = 17 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local twin_thread this_thread;
static TWIN_LIST(twin_thread *) ranks;
static twin_thread *turn;
static int64_t simulated_ms, activity;

static void forget_thread(void *thread) { twin_clock_clear(&((twin_thread *)thread)->clock); }

static void forget_at_its_end(void) {
    static pthread_key_t key;
    static bool has_key;
    has_key = has_key || !pthread_key_create(&key, forget_thread);
    if (has_key && !pthread_getspecific(key)) pthread_setspecific(key, &this_thread);
}

int twin_lock(void) {
    if (this_thread.depth++) return 0;
    pthread_mutex_lock(&lock);
    twin.self = &this_thread;
    activity++;
    forget_at_its_end();
    if (!twin.devices) twin_start(NULL);
    return 0;
}

void twin_unlock(const int *unused) {
    (void)unused;
    if (!--this_thread.depth) pthread_mutex_unlock(&lock);
}

static void wait_for_turn(void) {
    while (turn != &this_thread) pthread_cond_wait(&this_thread.turn_came, &lock);
    twin.self = &this_thread;
}

static void give_turn(twin_thread *thread) {
    turn = thread;
    pthread_cond_signal(&thread->turn_came);
}

static bool can_go_on(twin_thread *thread) {
    if (!thread->ready || thread->timed_out || twin.failed) return true;
    twin.self = thread;
    bool ready = thread->ready(thread->ready_context);
    twin.self = &this_thread;
    return ready;
}

static bool run_another_rank(bool held_back_too) {
    if (!this_thread.takes_turns) return false;
    for (int i = 0, first = (int)twin_random((uint32_t)ranks.count); i < ranks.count; i++) {
        twin_thread *thread = ranks.items[(first + i) % ranks.count];
        if (thread == &this_thread || (!held_back_too && twin_has_bit(twin.config.held_back, thread->device))) continue;
        if (!can_go_on(thread)) continue;
        give_turn(thread);
        wait_for_turn();
        return true;
    }
    return false;
}

/* A search for something to move may poll every rank, so with many of them it is made more seldom. */
static bool by_chance(uint32_t odds) { return twin_random(odds * (uint32_t)(1 + ranks.count / FEW_RANKS)) == 0; }

static bool move_something(bool held_back_too) {
    if (by_chance(8) && run_another_rank(held_back_too)) return true;
    return twin_advance_a_stream(held_back_too) || run_another_rank(held_back_too);
}

void twin_yield(void) {
    if (twin.self->ready || twin.failed) return;
    if (twin_has_bit(twin.config.held_back, this_thread.device)) {
        while (!twin.failed && move_something(false)) continue;
    } else if (by_chance(16)) {
        for (uint32_t moves = twin_random(8); moves && move_something(false);) moves--;
    }
}

void twin_poll_pause(void) {
    if (!twin.self->ready && !twin.failed) move_something(true);
}

static void describe_waits(char *message) {
    twin_describe_streams(message);
    for (int i = 0; i < ranks.count; i++)
        twin_append(message, "; the thread of device %d is in %s", ranks.items[i]->device, ranks.items[i]->waits_in);
}

static void report_deadlock(void) {
    char waits[TWIN_MESSAGE_BYTES] = "";
    describe_waits(waits);
    twin_fault("deadlock in %s%s", this_thread.waits_in, waits);
}

static void end_the_stall(void) {
    twin_thread *first = NULL;
    for (int i = 0; i < ranks.count; i++) {
        twin_thread *thread = ranks.items[i];
        if (thread->deadline_ms && (!first || thread->deadline_ms < first->deadline_ms)) first = thread;
    }
    if (!first) {
        report_deadlock();
        return;
    }
    simulated_ms = first->deadline_ms;
    first->timed_out = true;
    strcpy(first->detail, "nothing could move");
    twin_describe_streams(first->detail);
}

static int64_t real_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

static void pause_unlocked(void) {
    pthread_mutex_unlock(&lock);
    nanosleep(&(struct timespec){0, POLL_NS}, NULL);
    pthread_mutex_lock(&lock);
    twin.self = &this_thread;
}

/* Where threads that the twin did not start may yet act, only real time can tell a stall from a deadlock. */
static void wait_in_real_time(int64_t start_ms, int timeout_ms) {
    static int64_t seen_activity, quiet_since_ms;
    int64_t now = real_ms();
    if (activity != seen_activity) seen_activity = activity, quiet_since_ms = now;
    if (timeout_ms && now - start_ms >= timeout_ms) {
        this_thread.timed_out = true;
    } else if (!timeout_ms && !twin.spans_processes && now - quiet_since_ms > UNSEEN_THREAD_PATIENCE_MS) {
        report_deadlock();
    } else {
        pause_unlocked();
    }
}

bool twin_await(const char *where, bool (*ready)(void *), void *context, int timeout_ms) {
    twin_thread *self = &this_thread;
    twin_yield();
    self->ready = ready, self->ready_context = context, self->waits_in = where;
    self->deadline_ms = timeout_ms ? simulated_ms + timeout_ms : 0;
    self->timed_out = false;
    int64_t start_ms = real_ms();
    bool done;
    while (!(done = ready(context)) && !self->timed_out && !twin.failed) {
        if (move_something(false) || (twin.config.held_back && move_something(true))) {
            activity++;
        } else if (self->takes_turns) {
            end_the_stall();
        } else {
            wait_in_real_time(start_ms, timeout_ms);
        }
    }
    self->ready = NULL;
    return done && !twin.failed;
}

typedef struct {
    pthread_t thread;
    int rank, count;
    void (*main)(int, void *);
    void *context;
    twin_thread *parent, **started;
} rank_start;

/* Threads arrive in any order, so the last one lists them by rank and gives the first turn. */
static void join_the_ranks(const rank_start *start) {
    static int arrived;
    TWIN_LOCKED;
    this_thread.takes_turns = true;
    this_thread.device = start->rank % twin.config.devices;
    pthread_cond_init(&this_thread.turn_came, NULL);
    twin_clock_join(&this_thread.clock, &start->parent->clock);
    start->started[start->rank] = &this_thread;
    if (++arrived == start->count) {
        arrived = 0;
        for (int i = 0; i < start->count; i++) *TWIN_PUSH(ranks) = start->started[i];
        give_turn(ranks.items[twin_random((uint32_t)ranks.count)]);
    }
    wait_for_turn();
}

static void leave_the_ranks(const rank_start *start) {
    TWIN_LOCKED;
    twin_clock_join(&start->parent->clock, &this_thread.clock);

    for (int i = 0; i < ranks.count; i++)
        if (ranks.items[i] == &this_thread) ranks.items[i] = ranks.items[--ranks.count];
    turn = NULL;
    if (ranks.count) give_turn(ranks.items[twin_random((uint32_t)ranks.count)]);
    pthread_cond_destroy(&this_thread.turn_came);
}

static void *run_rank(void *argument) {
    const rank_start *start = argument;
    join_the_ranks(start);
    start->main(start->rank, start->context);
    leave_the_ranks(start);
    return NULL;
}

void tcc_twin_run_ranks(int count, void (*rank_main)(int rank, void *context), void *context) {
    rank_start *starts = twin_zeroed(sizeof(rank_start) * (size_t)count);
    twin_thread **started = twin_zeroed(sizeof(twin_thread *) * (size_t)count);
    for (int rank = 0; rank < count; rank++) {
        rank_start *start = &starts[rank];
        *start = (rank_start){.rank = rank, .count = count, .main = rank_main, .context = context};
        start->parent = &this_thread, start->started = started;
        if (pthread_create(&start->thread, NULL, run_rank, start)) twin_out_of_memory();
    }
    for (int rank = 0; rank < count; rank++) pthread_join(starts[rank].thread, NULL);
    free(starts);
    free(started);
}
