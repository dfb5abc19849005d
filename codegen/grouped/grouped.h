/* Grouped and block-scaled products, and the steps that route their rows. cuBLASLt has no such call, so a Matmul with a
 * Grouping runs on tcc_hopper_grouped.cuh, or else on tcc_grouped_matmul.cuh. */
#ifndef TCC_CODEGEN_GROUPED_H
#define TCC_CODEGEN_GROUPED_H

#include "codegen/emit/writer.h"
#include "codegen/matmul/hopper.h"
#include "ir/grouped.h"

/* A tensor of three dims in its holder's buffer. */
typedef struct {
    int node;
    int64_t offset, strides[3];
} Strided;

struct Grouping {
    bool by_depth;          /* the groups are runs of k, and not batches of rows */
    int64_t matrices;       /* of b; or by depth, of the result */
    int64_t expected_tiles; /* of rows */
    int64_t tile_rows;
    Strided table;     /* each tile's group; or by depth, where each group begins */
    Strided scales[2]; /* if scale_depth */
    int64_t scale_depth, scale_columns;
};

/* The steps whose work a Hopper kernel's spare warps do. They still run where it cannot. */
struct Exchange {
    Step *dispatch, *homecoming; /* either may be NULL */
};

/* step.c */
bool suits_hopper(const Plan *plan, const Matmul *matmul); /* with a Grouping */
void expect_work(const Matmul *matmul, HopperWork *work);  /* makes it that of even routing */
int portable_tile(const Plan *plan, const Matmul *matmul, bool *on_tensor_cores);

/* emit.c */
void emit_grouped_step(Emitter *e, Step *step);
/* What a Hopper kernel's problem has beyond the plain one's. `counts` is for an Exchange. */
void emit_hopper_grouping(Writer *w, const Step *step, const HopperMatmul *hopper, const char *counts);
int64_t exchange_words(const Step *step, const HopperMatmul *hopper);
void count_grouped_bytes(const Plan *plan, const Matmul *matmul, Launch *launch); /* scales those of whole buffers */
void emit_pointer(Writer *w, const char *method, int node, int64_t offset, bool written);

/* routing.c */
Routing routing_for(const Plan *plan, const Node *moves); /* of a dispatch or a return */
int held_operand(const Plan *plan, const Step *step, int operand);
int64_t row_bytes(const Node *moves);

/* exchange.c */
bool wants_exchange(const Plan *plan, int gather);
int64_t exchanged_bytes(const Plan *plan, const Step *step, bool at_worst);
int64_t exposed_exchange_ns(const Plan *plan, const Step *step, int64_t compute_ns);

#endif
