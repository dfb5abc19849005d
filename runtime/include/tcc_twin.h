/* Control of the host twin, which runs CUDA, NCCL and cuBLASLt calls on the CPU. Only libtccrt-host has it.
 *
 * A host program calls tcc_twin_configure, makes its communicators with ncclCommInitAll, and hands tcc_twin_run_ranks
 * a function that does what one rank does on a GPU: cudaSetDevice, cudaMalloc, NAME_create, NAME_run and so on. */
#ifndef TCC_TWIN_H
#define TCC_TWIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    TCC_TWIN_WATCH, /* check and count every access */
    TCC_TWIN_FAST,  /* check no access, and take any host pointer for device memory */
    TCC_TWIN_DRY,   /* kernels and matmuls only declare their accesses; large copies and collectives move no data */
} tcc_twin_mode;

/* A zero field means the default: eight H100s. A program that never configures the twin gets those, with the seed in
 * the environment's TCC_TWIN_SEED and the mode in TCC_TWIN_MODE (watch, fast or dry). */
typedef struct {
    uint64_t seed;
    tcc_twin_mode mode;
    int devices;
    int arch, sms, threads_per_sm;
    int64_t shared_bytes_per_sm, shared_bytes_per_block, l2_bytes, memory_bytes;
    uint64_t without_peer_access; /* bit d: device d can map no other's memory */
    uint64_t held_back;           /* bit d: device d and its thread move only when nothing else can */
    /* The time that an event records. The twin has no clock of its own, so without this all events are at 0. */
    double (*clock_ms)(int device);
    uint64_t without_multicast; /* bit d: device d has no multicast address to share */
    uint64_t without_sm90a;     /* bit d: device d runs a build that lacks the kernels for sm_90a */
} tcc_twin_config;

/* Starts afresh: forgets the error and the counters. Call it while no rank runs. */
void tcc_twin_configure(const tcc_twin_config *config);

/* Calls `rank_main` on one thread a rank, with device `rank % devices` current, and returns when all have. The threads
 * take turns, in the seed's order, so they may wait for each other only inside CUDA, NCCL and libtccrt. Threads that a
 * program starts itself work too, but their order does not repeat and a deadlock takes a minute to find. */
void tcc_twin_run_ranks(int ranks, void (*rank_main)(int rank, void *context), void *context);

/* The first fault found, or NULL. After one, queued work is dropped and calls fail, except those that free. */
const char *tcc_twin_error(void);

typedef struct {
    int64_t kernel_launches; /* with copies and memsets within the device; without kernels that only signal */
    int64_t signal_launches; /* those kernels, and copies of a flag */
    int64_t matmul_calls;
    int64_t kernel_bytes;                  /* needs TCC_TWIN_WATCH; in a dry run, the bytes declared */
    int64_t bytes_sent;                    /* to other devices */
    int64_t bytes_requested, sector_bytes; /* their ratio is the sector efficiency */
    int64_t shared_requests, bank_conflicts;
    int64_t multicast_loads;
    int64_t lost_priorities; /* graphs that were instantiated without their streams' */
    int64_t nccl_bytes_sent; /* the part of bytes_sent that NCCL moves */
    int64_t mma_instructions;
} tcc_twin_counters;

/* Work counts when it runs, so synchronise first. NAME_create warms up collectives: reset after it. A rank's
 * bytes_sent may grow until its peers have finished too. */
tcc_twin_counters tcc_twin_read_counters(int device);
void tcc_twin_reset_counters(int device);

/* Allocations, streams, events, graphs, communicators and cuBLASLt objects that nothing has destroyed. */
int64_t tcc_twin_live_objects(void);
/* Names some of them, or is NULL if there is none. */
const char *tcc_twin_leaks(void);

/* Makes this thread's nth call from now of CUDA, NCCL or cuBLASLt fail, unless it frees something; 0 cancels. */
void tcc_twin_fail_call(int n);
/* The name of the call that failed so, or NULL if it has not come yet. */
const char *tcc_twin_failed_call(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
