/* Configuration, faults and counters. */
#include "runtime/host/stream.h"

#include <stdarg.h>
#include <stdio.h>

twin_state twin;

static int64_t live[TWIN_KINDS];

void twin_out_of_memory(void) {
    fputs("tcc: the host twin is out of memory\n", stderr);
    abort();
}

void *twin_resize(void *memory, size_t bytes) {
    void *resized = realloc(memory, bytes ? bytes : 1);
    if (!resized) twin_out_of_memory();
    return resized;
}

void *twin_zeroed(size_t bytes) { return memset(twin_resize(NULL, bytes), 0, bytes); }

/* splitmix64 */
uint32_t twin_random(uint32_t below) {
    uint64_t x = twin.random += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return (uint32_t)((x >> 32) * below >> 32);
}

#define FORMAT_INTO(message, used, format)                                                                             \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        vsnprintf((message) + (used), TWIN_MESSAGE_BYTES - (used), format, arguments);                                 \
        va_end(arguments);                                                                                             \
    } while (0)

bool twin_fault(const char *format, ...) {
    if (!twin.failed) FORMAT_INTO(twin.error, 0, format);
    twin.failed = true;
    return false;
}

int twin_refuse(int status, const char *format, ...) {
    FORMAT_INTO(twin.self->detail, 0, format);
    return status;
}

void twin_append(char *message, const char *format, ...) {
    size_t used = strlen(message);
    FORMAT_INTO(message, used, format);
}

bool twin_call_fails(const char *name) {
    twin_thread *self = twin.self;
    if (self->ready || self->depth > 1) return twin.failed;
    self->detail[0] = 0;
    if (!self->calls_until_failure || --self->calls_until_failure) return twin.failed;
    self->failed_call = name;
    return true;
}

static tcc_twin_config from_environment(void) {
    const char *seed = getenv("TCC_TWIN_SEED"), *mode = getenv("TCC_TWIN_MODE");
    tcc_twin_config config = {.seed = seed ? strtoull(seed, NULL, 10) : 0};
    if (mode && !strcmp(mode, "fast")) config.mode = TCC_TWIN_FAST;
    if (mode && !strcmp(mode, "dry")) config.mode = TCC_TWIN_DRY;
    return config;
}

static tcc_twin_config with_defaults(tcc_twin_config config) {
    if (!config.devices) config.devices = 8;
    if (!config.arch) config.arch = 90;
    if (!config.sms) config.sms = 132;
    if (!config.threads_per_sm) config.threads_per_sm = 2048;
    if (!config.shared_bytes_per_sm) config.shared_bytes_per_sm = 228 << 10;
    if (!config.shared_bytes_per_block) config.shared_bytes_per_block = 227 << 10;
    if (!config.l2_bytes) config.l2_bytes = 50 << 20;
    if (!config.memory_bytes) config.memory_bytes = INT64_C(80) << 30;
    return config;
}

void twin_start(const tcc_twin_config *config) {
    twin_reset_streams();
    for (int i = 0; i < twin.config.devices; i++) {
        free(twin.devices[i].maps_peer);
        twin_clock_clear(&twin.devices[i].retired);
    }
    free(twin.devices);
    twin.config = with_defaults(config ? *config : from_environment());
    twin.random = twin.config.seed;
    twin.failed = twin.ignores_races = twin.spans_processes = false;
    twin.fillers_first = twin.config.seed % 2 == 0;
    twin.devices = twin_zeroed(sizeof(twin_device) * (size_t)twin.config.devices);
    for (int i = 0; i < twin.config.devices; i++) {
        twin.devices[i].one_queue = twin_random(4) == 0;
        twin.devices[i].maps_peer = twin_zeroed((size_t)twin.config.devices);
    }
}

void tcc_twin_configure(const tcc_twin_config *config) {
    TWIN_LOCKED;
    twin_start(config);
    twin.self->device = 0;
}

const char *tcc_twin_error(void) {
    TWIN_LOCKED;
    return twin.failed ? twin.error : NULL;
}

tcc_twin_counters tcc_twin_read_counters(int device) {
    TWIN_LOCKED;
    return twin.devices[device].counters;
}

void tcc_twin_reset_counters(int device) {
    TWIN_LOCKED;
    twin.devices[device].counters = (tcc_twin_counters){0};
}

void twin_count_object(twin_kind kind, int change) { live[kind] += change; }

int64_t tcc_twin_live_objects(void) {
    TWIN_LOCKED;
    int64_t total = 0;
    for (int kind = 0; kind < TWIN_KINDS; kind++) total += live[kind];
    return total;
}

const char *tcc_twin_leaks(void) {
    static const char *const names[TWIN_KINDS] = {"allocations", "streams",       "events",
                                                  "graphs",      "communicators", "cuBLASLt objects"};
    static char message[TWIN_MESSAGE_BYTES];
    TWIN_LOCKED;
    message[0] = 0;
    for (int kind = 0; kind < TWIN_KINDS; kind++)
        if (live[kind])
            twin_append(message, "%s%s: %lld", *message ? ", " : "leaked ", names[kind], (long long)live[kind]);
    return *message ? message : NULL;
}

void tcc_twin_fail_call(int n) {
    TWIN_LOCKED;
    twin.self->calls_until_failure = n;
    twin.self->failed_call = NULL;
}

const char *tcc_twin_failed_call(void) {
    TWIN_LOCKED;
    return twin.self->failed_call;
}
