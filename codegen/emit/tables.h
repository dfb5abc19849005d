/* What the printers of the tables share. */
#ifndef TCC_CODEGEN_TABLES_H
#define TCC_CODEGEN_TABLES_H

#include "codegen/emit/emit.h"

/* A user's function is declared under this and its name, which can then clash with nothing in the file. */
#define CALLEE_PREFIX "tcc_callee_"

/* A piece of the file. They are written in the order of their keys. */
typedef struct {
    const char *key, *text;
} Entry;

typedef Vec(Entry) Entries;

typedef struct {
    Arena *arena;
    const Plan *plan;
    Entries descriptions;
    Map described, description_names;
    Vec(const char *) names; /* of the descriptions */
    int stage;
    int *first_rows,
        printed_rows;     /* by kernel: they stand in the order of the listing, so a changed one stays in place */
    uint64_t fingerprint; /* of all but the names of values */
} Tables;

typedef struct {
    const char *name, *kind, *what;
    int buffers[MAX_STEP_BUFFERS], buffer_count;
    int kernel; /* or -1 */
} Row;

typedef Vec(Row) Rows;

/* tables.c */
Rows rows_of(Tables *t, const Step *step);
const char *summary_of(Tables *t, const Step *step); /* or NULL */
const char *describe_constant(Tables *t, const Buffer *buffer);
void add_sorted(Text *out, Entries *entries);

/* listing.c: the current stage's tables, and its row in the list of stages. */
void add_stage(Tables *t, Text *out, Text *list);

#endif
