/* The one way to report a problem with a user's input. */
#ifndef TCC_LIB_DIAG_H
#define TCC_LIB_DIAG_H

#include "lib/text.h"

/* Lines and columns count from 1. Line 0 means the file as a whole. */
typedef struct {
    int line, column;
} Pos;

typedef struct {
    const char *file;   /* as messages name it */
    const char *source; /* the file's text, for quoting its lines; may be NULL */
    size_t source_length;
    Text messages; /* the caller sets its arena, and prints it */
    int errors;
    int known_line; /* where the last quoted line begins, so that quoting in order reads the file once */
    size_t known_offset;
} Diag;

enum { MAX_ERRORS = 20 };
/* Once this holds, nothing more is reported, and a reader may as well stop. */
static inline bool diag_is_full(const Diag *diag) { return diag->errors > MAX_ERRORS; }

/* Adds `file:line:col: error: ...` and the source line. Returns false, for `return error_at(...)`. */
bool error_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));
void warning_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));
void note_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));

#endif
