/* The text in a listing: names with their indices, and sets of indices. */
#ifndef TCC_LISTING_NAMES_H
#define TCC_LISTING_NAMES_H

#include "runtime/plan.h"

enum { TCC_NAME_BYTES = 600 };

typedef struct {
    char family[TCC_NAME_BYTES]; /* with {i} for any index */
    char own[TCC_NAME_BYTES];    /* with the index filled in */
    char plain[TCC_NAME_BYTES];  /* as the graph has it */
} tcc_name;

void tcc_read_name(const char *text, int index, tcc_name *name);

typedef struct {
    int first, count, step;
} tcc_run_of_indices;

/* Reads one run, and returns the text after it and its comma. */
const char *tcc_read_indices(const char *text, tcc_run_of_indices *run);
bool tcc_has_index(const char *indices, int index);

/* From strings, which must outlive it, to numbers. */
typedef struct {
    struct tcc_directory_entry {
        const char *key;
        int value;
    } * entries;
    size_t count, capacity;
} tcc_directory;

int tcc_look_up(const tcc_directory *directory, const char *key); /* or -1 */
/* The first value of a key stays. */
tcc_status tcc_enter(tcc_directory *directory, const char *key, int value);

#endif
