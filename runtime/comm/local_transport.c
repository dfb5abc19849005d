/* Messages between ranks that share a device. A rank leaves a letter for each reader of its source, with an event that
 * says the data is there. The reader copies or reduces it, and returns the letter with an event that says it is done.
 * Nothing is enqueued before all that it waits for, so it works on a GPU whose streams share hardware queues. */
#include "runtime/kernels.h"
#include "runtime/plan.h"

#include <pthread.h>

typedef enum { LETTER_LEFT, LETTER_TAKEN, LETTER_RETURNED } letter_state;

typedef struct letter {
    struct letter *next;
    int writer, reader;
    const char *data;
    letter_state state;
} letter;

typedef struct {
    cudaEvent_t ready, done;
} rank_events;

struct tcc_local_world {
    pthread_mutex_t lock;
    int ranks, reading; /* how many may be about to enqueue a read of another's memory */
    bool broken;
    letter *letters; /* oldest first */
    rank_events events[];
};

typedef struct {
    tcc_local_world *world;
    int writer, reader;
    letter_state state;
    letter *found;
} letter_search;

tcc_status tcc_local_world_create(tcc_local_world **world, int ranks) {
    if (!world || ranks < 1) return tcc_fail(TCC_ERROR_ARGUMENT, "a local world needs a rank, and a place to be put");
    TRY_HOST_MEMORY(*world = calloc(1, sizeof **world + sizeof(rank_events) * (size_t)ranks));
    pthread_mutex_init(&(*world)->lock, NULL);
    (*world)->ranks = ranks;
    return TCC_OK;
}

void tcc_local_world_destroy(tcc_local_world *world) {
    if (!world) return;
    for (letter *next; world->letters; world->letters = next) {
        next = world->letters->next;
        free(world->letters);
    }
    for (int rank = 0; rank < world->ranks; rank++) {
        if (world->events[rank].ready) cudaEventDestroy(world->events[rank].ready);
        if (world->events[rank].done) cudaEventDestroy(world->events[rank].done);
    }
    pthread_mutex_destroy(&world->lock);
    free(world);
}

static tcc_status open_team(tcc_plan *plan, tcc_team *team) {
    (void)team;
    tcc_local_world *world = plan->options.local_world;
    if (world->ranks != plan->ranks)
        return tcc_fail(TCC_ERROR_ARGUMENT, "the local world has %d ranks, and the program %d", world->ranks,
                        plan->ranks);
    rank_events *events = &world->events[plan->rank];
    if (plan->ranks == 1 || events->done) return TCC_OK;
    if (!events->ready) TRY_CUDA(cudaEventCreateWithFlags(&events->ready, cudaEventDisableTiming));
    TRY_CUDA(cudaEventCreateWithFlags(&events->done, cudaEventDisableTiming));
    return TCC_OK;
}

static bool reads_from(const tcc_message *message, int reader, int writer) {
    switch (message->kind) {
    case TCC_REDUCE: return reader == message->peer;
    case TCC_BROADCAST: return writer == message->peer;
    default: return true;
    }
}

static bool gives_to(const tcc_message *message, const tcc_team *team, int member) {
    if (message->kind >= TCC_SEND) return message->kind == TCC_SEND && member == message->peer;
    return reads_from(message, member, team->position);
}

static bool takes_from(const tcc_message *message, const tcc_team *team, int member) {
    if (message->kind >= TCC_SEND) return message->kind == TCC_RECEIVE && member == message->peer;
    return reads_from(message, team->position, member);
}

static tcc_status leave_letter(tcc_plan *plan, int reader, const char *data) {
    tcc_local_world *world = plan->options.local_world;
    letter *fresh = malloc(sizeof *fresh), **link = &world->letters;
    TRY_HOST_MEMORY(fresh);
    *fresh = (letter){NULL, plan->rank, reader, data, LETTER_LEFT};
    pthread_mutex_lock(&world->lock);
    while (*link) link = &(*link)->next;
    *link = fresh;
    pthread_mutex_unlock(&world->lock);
    return TCC_OK;
}

static bool has_letter(void *context) {
    letter_search *search = context;
    pthread_mutex_lock(&search->world->lock);
    letter *one = search->world->letters;
    while (one && (one->writer != search->writer || one->reader != search->reader || one->state != search->state))
        one = one->next;
    search->found = one;
    bool over = one || search->world->broken;
    pthread_mutex_unlock(&search->world->lock);
    return over;
}

/* Waits for the oldest letter in a state, moves it to the next, and orders the stream after its other party. */
static tcc_status handle_letter(tcc_plan *plan, int other, letter_state state, cudaStream_t stream, const char **data) {
    tcc_local_world *world = plan->options.local_world;
    bool mine = state == LETTER_RETURNED;
    letter_search search = {world, mine ? plan->rank : other, mine ? other : plan->rank, state, NULL};
    if (!has_letter(&search)) tcc_platform_await(has_letter, &search, plan->options.timeout_ms);
    if (!search.found)
        return tcc_fail(TCC_ERROR_TIMEOUT, "rank %d has failed or is late. %s", other, tcc_platform_detail());
    *data = search.found->data;
    pthread_mutex_lock(&world->lock);
    letter **link = &world->letters;
    while (mine && *link != search.found) link = &(*link)->next;
    if (mine) *link = search.found->next;
    search.found->state = LETTER_TAKEN;
    pthread_mutex_unlock(&world->lock);
    if (mine) free(search.found);
    if (other == plan->rank) return TCC_OK;
    TRY_CUDA(cudaStreamWaitEvent(stream, mine ? world->events[other].done : world->events[other].ready, 0));
    return TCC_OK;
}

static void return_letters(tcc_plan *plan) {
    tcc_local_world *world = plan->options.local_world;
    pthread_mutex_lock(&world->lock);
    for (letter *one = world->letters; one; one = one->next)
        if (one->reader == plan->rank && one->state == LETTER_TAKEN) one->state = LETTER_RETURNED;
    pthread_mutex_unlock(&world->lock);
}

static tcc_status reduce(const tcc_plan *plan, const tcc_message *message, tcc_fold *fold, cudaStream_t stream) {
    unsigned blocks = (unsigned)tcc_min(4 * plan->sms, (message->count + TCC_FOLD_THREADS - 1) / TCC_FOLD_THREADS);
    cudaLaunchConfig_t config = {.gridDim = {blocks, 1, 1}, .blockDim = {TCC_FOLD_THREADS, 1, 1}, .stream = stream};
    void *to = message->to, *parameters[] = {&to, fold};
    TRY_CUDA(cudaLaunchKernelExC(&config, tcc_fold_kernels[message->dtype], parameters));
    return TCC_OK;
}

static tcc_status receive(tcc_plan *plan, const tcc_message *message, cudaStream_t stream) {
    const tcc_team *team = &plan->teams.items[message->team];
    bool reduces =
        message->kind == TCC_ALL_REDUCE || message->kind == TCC_REDUCE_SCATTER || message->kind == TCC_REDUCE;
    if (reduces && team->size > TCC_MAX_PEERS)
        return tcc_fail(TCC_ERROR_UNSUPPORTED, "ranks that share a device reduce in groups of at most %d",
                        TCC_MAX_PEERS);
    size_t bytes = (size_t)(message->count * tcc_element_bytes(message->dtype));
    tcc_fold fold = {.peers.position = team->position, .count = message->count, .reduce = message->reduce};
    for (int member = 0; member < team->size; member++) {
        const char *data = NULL;
        if (!takes_from(message, team, member)) continue;
        TRY(handle_letter(plan, team->ranks[member], LETTER_LEFT, stream, &data));
        if (!bytes) continue;
        if (reduces) {
            fold.peers.data[fold.peers.size++] =
                data + (message->kind == TCC_REDUCE_SCATTER ? (size_t)team->position * bytes : 0);
        } else {
            char *to = message->to + (message->kind == TCC_ALL_GATHER ? (size_t)member * bytes : 0);
            if (to != data) TRY_CUDA(cudaMemcpyAsync(to, data, bytes, cudaMemcpyDeviceToDevice, stream));
        }
    }
    return fold.peers.size ? reduce(plan, message, &fold, stream) : TCC_OK;
}

/* Leaves the messages' letters, or waits for their return. */
static tcc_status visit_readers(tcc_plan *plan, const tcc_message *messages, int count, bool leave,
                                cudaStream_t stream) {
    TCC_FOR_EACH (message, messages, count) {
        const tcc_team *team = &plan->teams.items[message->team];
        for (int member = 0; member < team->size; member++) {
            const char *data = message->from;
            if (!gives_to(message, team, member)) continue;
            int reader = team->ranks[member];
            TRY(leave ? leave_letter(plan, reader, data) : handle_letter(plan, reader, LETTER_RETURNED, stream, &data));
        }
    }
    return TCC_OK;
}

static tcc_status exchange_letters(tcc_plan *plan, const tcc_message *messages, int count, cudaStream_t stream) {
    const rank_events *events = &plan->options.local_world->events[plan->rank];

    if (events->ready) TRY_CUDA(cudaEventRecord(events->ready, stream));
    TRY(visit_readers(plan, messages, count, true, stream));
    for (int i = 0; i < count; i++) TRY(receive(plan, &messages[i], stream));
    /* A slow writer may yet wait for the last exchange, which may have been on another stream, and get this record. */
    if (events->done) TRY_CUDA(cudaStreamWaitEvent(stream, events->done, 0));
    if (events->done) TRY_CUDA(cudaEventRecord(events->done, stream));
    return_letters(plan);

    return visit_readers(plan, messages, count, false, stream);
}

/* Returns whether the world is whole. */
static bool count_reader(tcc_local_world *world, int change) {
    pthread_mutex_lock(&world->lock);
    world->reading += change;
    bool whole = !world->broken;
    pthread_mutex_unlock(&world->lock);
    return whole;
}

static tcc_status exchange(tcc_plan *plan, const tcc_message *messages, int count, cudaStream_t stream) {
    tcc_platform_begin_step("a copy between ranks", NULL, 0, false); /* the step does not list its peers' memory */
    tcc_status status = count_reader(plan->options.local_world, 1)
                            ? exchange_letters(plan, messages, count, stream)
                            : tcc_fail(TCC_ERROR_TIMEOUT, "another rank has failed");
    count_reader(plan->options.local_world, -1);
    tcc_platform_end_step(false);
    return status;
}

static bool nobody_reads(void *context) {
    tcc_local_world *world = context;
    pthread_mutex_lock(&world->lock);
    bool nobody = !world->reading;
    pthread_mutex_unlock(&world->lock);
    return nobody;
}

static tcc_status check(tcc_plan *plan) {
    (void)plan;
    return TCC_OK;
}

/* Once all reads of a failed rank's memory are enqueued, freeing it waits for them. */
static void close_teams(tcc_plan *plan) {
    tcc_local_world *world = plan->options.local_world;
    pthread_mutex_lock(&world->lock);
    world->broken |= plan->broken;
    pthread_mutex_unlock(&world->lock);
    if (plan->broken) tcc_platform_await(nobody_reads, world, plan->options.timeout_ms);
}

const tcc_transport tcc_local_transport = {open_team, exchange, check, close_teams};
