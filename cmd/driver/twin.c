#include "cmd/driver/driver.h"
#include "tcc_twin.h"

#include <stdio.h>
#include <stdlib.h>

/* For testing bench and tune: TCC_TWIN_CLOCK gives the microseconds that pass for a launch, for a matmul call and for a
 * kilobyte sent, on the last device. The others are faster. */
static double injected_rates[3], last_device;

static double injected_clock(int device) {
    tcc_twin_counters c = tcc_twin_read_counters(device);
    double us = injected_rates[0] * (double)c.kernel_launches + injected_rates[1] * (double)c.matmul_calls +
                injected_rates[2] * (double)c.bytes_sent / 1000;
    return us / 1000 * (device + 1) / (last_device + 1);
}

void device_prepare(Job *job) {
    char *rates = getenv("TCC_TWIN_CLOCK");
    for (int i = 0; i < COUNT(injected_rates) && rates; i++) injected_rates[i] = strtod(rates, &rates);
    last_device = job->signature->ranks - 1;
    int64_t held_back = setting(job, "held_back", -1);
    tcc_twin_configure(&(tcc_twin_config){
        .clock_ms = rates ? injected_clock : NULL,
        .seed = (uint64_t)setting(job, "seed", 0),
        .mode = !job->runs.count           ? TCC_TWIN_DRY
                : setting(job, "watch", 1) ? TCC_TWIN_WATCH
                                           : TCC_TWIN_FAST,
        .devices = setting(job, "share", 0) ? 1 : job->signature->ranks,
        .arch = (int)setting(job, "arch", 0),
        .sms = (int)setting(job, "sms", 0),
        .threads_per_sm = (int)setting(job, "threads_per_sm", 0),
        .shared_bytes_per_sm = setting(job, "shared_bytes_per_sm", 0),
        .shared_bytes_per_block = setting(job, "shared_bytes_per_block", 0),
        .l2_bytes = setting(job, "l2_bytes", 0),
        .memory_bytes = setting(job, "memory_bytes", 0),
        .held_back = held_back >= 0 && held_back < 64 ? (uint64_t)1 << held_back : 0,
    });
}

void device_run_ranks(Job *job) { tcc_twin_run_ranks(job->signature->ranks, run_rank, job); }

void device_start_counting(const Job *job, int rank) {
    if (!job->local_world) tcc_twin_reset_counters(rank);
}

const char *device_fault(void) { return tcc_twin_error(); }

void device_finish(Job *job) {
    if (tcc_twin_error() || tcc_twin_leaks())
        fail(job, "left allocated: %s", tcc_twin_leaks() ? tcc_twin_leaks() : "nothing");
    for (int rank = 0; rank < job->signature->ranks && !job->local_world; rank++) {
        tcc_twin_counters c = tcc_twin_read_counters(rank);
        const int64_t counted[COUNTED_FIELDS] = {c.kernel_launches, c.matmul_calls,    c.kernel_bytes,
                                                 c.bytes_sent,      c.bytes_requested, c.sector_bytes,
                                                 c.bank_conflicts,  c.nccl_bytes_sent, c.mma_instructions};
        for (int i = 0; i < COUNTED_FIELDS; i++)
            printf("%lld%c", (long long)(counted[i] / max64(job->runs.count, 1)), i + 1 < COUNTED_FIELDS ? ' ' : '\n');
    }
}
