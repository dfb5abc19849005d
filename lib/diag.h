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
    Text messages; /* the caller prints them */
    int errors;
} Diag;

/* Adds `file:line:col: error: ...` and the source line. Returns false, for `return error_at(...)`. */
bool error_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));
void warning_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));
void note_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));

#endif
