/* What the checkpoint loader's files share. */
#ifndef TCC_RUNTIME_CHECKPOINT_CHECKPOINT_H
#define TCC_RUNTIME_CHECKPOINT_CHECKPOINT_H

#include "runtime/include/tcc_checkpoint.h"

/* Keeps the message for tcc_checkpoint_error, and returns false. */
bool tcc_checkpoint_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* 0 for a dtype that this loader does not know. */
int tcc_stored_dtype_bytes(const char *dtype);

/* Into how many stored tensors the input's name divides it; 0 if it is stored whole, or can only be. */
int64_t tcc_piece_count(const tcc_checkpoint *checkpoint, const tcc_tensor *tensor);
/* They count in row-major order. NULL, with a message, if no file holds that one. */
const tcc_stored *tcc_find_piece(const tcc_checkpoint *checkpoint, const tcc_tensor *tensor, int64_t index);

/* Of two tensors with one name, that with the greater claim counts. */
enum { TCC_ADDED_BEFORE, TCC_JUST_ADDED, TCC_CHOSEN_BY_INDEX };

typedef struct {
    tcc_stored stored; /* which owns its name */
    int claim;
} tcc_entry;

typedef struct {
    tcc_entry *items;
    size_t count, capacity;
} tcc_entries;

/* Appends a file's tensors, in the order of their names. It may append some and then fail. */
bool tcc_read_header(tcc_entries *entries, const char *path, const char *bytes, size_t size);

/* Just enough JSON for a header and an index, read in place, so that libtccrt needs no other library. After any
 * fault, `failed` stays set and every call returns at once. */
typedef struct {
    const char *at, *end;
    bool failed;
} tcc_json;

void tcc_json_open(tcc_json *json, char bracket);
/* Whether another item follows; if not, the closing bracket has been read. `index` counts the items so far. */
bool tcc_json_more(tcc_json *json, char bracket, int64_t index);
/* The caller frees it. NULL on a fault. */
char *tcc_json_string(tcc_json *json);
char *tcc_json_key(tcc_json *json);
int64_t tcc_json_size(tcc_json *json);
void tcc_json_skip(tcc_json *json);
/* Whether there was no fault, and only spaces are left. */
bool tcc_json_ends(tcc_json *json);

#endif
