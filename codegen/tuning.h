/* Choices that a measurement can overrule. A pass asks by a key that describes the work, never by a node's name, so
 * equal layers share one choice, and an entry for another shape is simply never asked for. */
#ifndef TCC_CODEGEN_TUNING_H
#define TCC_CODEGEN_TUNING_H

#include "ir/target.h"
#include "lib/map.h"

typedef struct {
    const char *key;
    const char *choice;  /* NULL: the model's */
    const char *options; /* words; NULL until a pass asks */
    const char *usual;   /* the model's choice */
    Pos pos;
} Knob;

/* Start one with `Tuning tuning = {.keys = {.arena = arena}}`. */
typedef struct Tuning {
    Map keys;
    Vec(Knob) knobs;
    int64_t cublas_version; /* that the algorithms were chosen with */
} Tuning;

/* The choice for a key: one of `options`, which spaces part. `tuning` may be NULL. */
const char *tuned(Tuning *tuning, const char *usual, const char *options, const char *key, ...)
    __attribute__((format(printf, 4, 5)));
int tuned_number(Tuning *tuning, int usual, const char *options, const char *key, ...)
    __attribute__((format(printf, 4, 5)));

/* A file for another target is ignored, with a warning. `diag` then quotes the file. */
bool read_tuning(const char *path, const Target *target, Tuning *tuning, Diag *diag);
/* After compiling: warns of each entry that took no effect. */
void warn_of_unused(const Tuning *tuning, Diag *diag);
void print_tuning(Text *out, const Tuning *tuning, const Target *target, const char *comment);

#endif
