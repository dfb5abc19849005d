/* One tree for JSON and YAML, with the position of each value. */
#ifndef TCC_LIB_DOCUMENT_H
#define TCC_LIB_DOCUMENT_H

#include "lib/diag.h"

enum { MAX_FILE_BYTES = 256 << 20, MAX_NESTING = 64, MAX_NODES = 1000000, MAX_VALUES = 24000000 };

typedef enum { DOC_NULL, DOC_BOOL, DOC_INTEGER, DOC_FLOAT, DOC_STRING, DOC_LIST, DOC_MAP } DocKind;

typedef struct Doc {
    DocKind kind : 4;
    int count : 28; /* of a list's items or a map's keys */
    Pos pos;
    const char *text; /* a scalar, as written but for quotes and escapes */
    union {
        int64_t integer;         /* or bool */
        double number;           /* an integer past 64 bits is a float */
        const struct Doc *items; /* in a map: key, value, key, value */
    };
} Doc;

/* Tells the encoding and the syntax from the bytes. Sets the source in `diag`. NULL after reporting an error. */
const Doc *parse_document(Arena *arena, const char *bytes, size_t length, Diag *diag);
/* Also sets the file's name in `diag`, whose arena keeps the text. */
const Doc *load_document(Arena *arena, const char *path, Diag *diag);

/* NULL if the key is absent or null. */
const Doc *doc_get(const Doc *map, const char *key);
static inline const Doc *doc_key(const Doc *map, int i) { return &map->items[2 * (size_t)i]; }
static inline const Doc *doc_value(const Doc *map, int i) { return doc_key(map, i) + 1; }
bool doc_is(const Doc *doc, const char *string);
/* For messages: "a list", "the number 3", "'abc'". */
const char *doc_describe(Arena *arena, const Doc *doc);

#endif
