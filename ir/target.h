/* The machine that a plan is made for: one of configs/, or a user's file. All integers, so that plans repeat. */
#ifndef TCC_IR_TARGET_H
#define TCC_IR_TARGET_H

#include "lib/diag.h"

typedef struct {
    const char *name;
    int64_t arch; /* 80, 89, 90, 100 */
    int64_t sms, threads_per_sm;
    int64_t shared_bytes_per_sm, shared_bytes_per_block, l2_bytes, memory_bytes;
    int64_t memory_gb_per_s;
    int64_t f32_gflops, half_gflops, fp8_gflops; /* what a large cuBLASLt call reaches; fp8 is 0 without such cores */
    int64_t launch_ns;
    int64_t gpus_per_node;
    int64_t link_gb_per_s, link_latency_ns;       /* NCCL within a node: one way, and a small collective's time */
    int64_t network_gb_per_s, network_latency_ns; /* the same between nodes, for one GPU */
    int64_t copy_gb_per_s, copy_latency_ns;       /* copy engines to a peer; 0 GB/s without peer access */
    int64_t multimem;                             /* 0 or 1 */
} Target;

/* `which` is a built-in name or a path. */
bool target_load(Arena *arena, const char *which, Target *target, Diag *diag);
bool target_is_built_in(const char *name);
bool target_parse(Arena *arena, const char *text, size_t length, Target *target, Diag *diag);

#endif
