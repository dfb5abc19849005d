/* How much device memory a plan takes. The compiler states it and the runtime uses it, so both call this. */
#ifndef TCC_ROOM_H
#define TCC_ROOM_H

#include <stdbool.h>
#include <stdint.h>

enum {
    TCC_ALIGNMENT = 256,
    TCC_CUBLAS_BYTES = 32 << 20,      /* the most, on each of two streams */
    TCC_IPC_UNIT = 2 << 20,           /* to export less would expose the allocations beside it */
    TCC_SPARE_FLAG_BYTES = 256 << 10, /* for the plans that may come to share a plan's symmetric memory */
    TCC_VOTE_BYTES = 256,
    TCC_EMPTY_K = 16, /* columns of zeros that stand for an empty sum */
};

/* An upper bound: a row takes at most four sets of flags, each with words for its start, its end and each piece. */
static inline int64_t tcc_flag_bytes(int64_t rows, int64_t pieces) {
    return (rows * 4 * (2 + 16 * (3 + pieces)) * 4 + 255) / 256 * 256;
}

typedef struct {
    int64_t bytes;
    bool is_symmetric;
    int first_use, last_use; /* positions among the steps */
    int64_t offset;
} tcc_tenant;

typedef struct {
    int64_t bytes[2]; /* of the workspace and of the symmetric memory */
    int peak_at;      /* the step at which one last grew */
} tcc_room;

/* Gives each an offset, reusing the room of those that are dead. Their order does not matter. False without memory. */
bool tcc_house(tcc_tenant *tenants, int count, tcc_room *room);

#endif
