/* The one way to report a problem with a user's input. */
#ifndef TCC_LIB_DIAG_H
#define TCC_LIB_DIAG_H

#include "lib/text.h"

/* Lines and columns count from 1. Line 0 means the file as a whole. */
typedef struct {
    int line, column;
    int origin; /* from diag_add_origin, or 0 for the main file */
} Pos;

/* How a place was reached: in another file, or by a call or a repeat at `via`. */
typedef struct {
    struct Diag *source; /* only its file and text count */
    Pos via;
    const char *note;
} Origin;

enum { MAX_ERRORS = 20 };

typedef struct Diag {
    const char *file;   /* as messages name it */
    const char *source; /* the file's text, for quoting its lines; may be NULL */
    size_t source_length;
    Text messages; /* the caller sets its arena, and prints it */
    int errors, warnings;
    Vec(Origin) origins;
    Pos reported[2 * MAX_ERRORS]; /* what is wrong in each round of a repeat is said once */
    int reported_count;
    bool is_muted;  /* the notes of such a repetition */
    int known_line; /* where the last quoted line begins, so that quoting in order reads the file once */
    size_t known_offset;
} Diag;

/* Once this holds, nothing more is reported, and a reader may as well stop. */
static inline bool diag_is_full(const Diag *diag) { return diag->errors > MAX_ERRORS; }

/* Adds `file:line:col: error: ...` and the source line. Returns false, for `return error_at(...)`. */
bool error_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));
void warning_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));
void note_at(Diag *diag, Pos pos, const char *format, ...) __attribute__((format(printf, 3, 4)));

int diag_add_origin(Diag *diag, Origin origin);
Diag *diag_source(Diag *diag, Pos pos);
static inline const char *diag_file(Diag *diag, Pos pos) { return diag_source(diag, pos)->file; }
/* The file's text from there on, or NULL. */
const char *diag_text_at(Diag *diag, Pos pos, size_t *length);

#endif
