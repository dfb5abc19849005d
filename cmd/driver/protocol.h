/* What tcc and the driver agree on, beyond the command line in driver.h. */
#ifndef TCC_CMD_DRIVER_PROTOCOL_H
#define TCC_CMD_DRIVER_PROTOCOL_H

/* The name of addend i >= 1 of a partial input. No value's name can hold that character. */
#define ADDEND_NAME "%s\x01%d"

/* With no arguments the driver prints a line for each GPU: this, and then its architecture, such as 90. */
#define GPU_PREFIX "gpu sm_"

/* With time=N the driver prints cuBLASLt's version, and then for each rank: how many steps it has, the nanoseconds of
 * N runs, and those of each step. Otherwise the twin's driver prints a line of these for each rank, for one run. */
enum {
    COUNTED_LAUNCHES,
    COUNTED_MATMULS,
    COUNTED_KERNEL_BYTES,
    COUNTED_SENT,
    COUNTED_REQUESTED,
    COUNTED_SECTOR_BYTES,
    COUNTED_CONFLICTS,
    COUNTED_NCCL_SENT,
    COUNTED_MMA,
    COUNTED_FIELDS
};

#endif
