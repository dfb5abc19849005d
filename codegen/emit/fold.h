/* Finds the loops over layers in a run of steps, and over microbatches in a stage's turns. */
#ifndef TCC_CODEGEN_FOLD_H
#define TCC_CODEGEN_FOLD_H

#include "lib/series.h"

/* Steps of equal `form` are the same but for `index`, from which their names' indices count. That is -1 if they have
 * none. */
typedef struct {
    int form, index;
} Shaped;

/* A step of a loop's body. */
typedef struct {
    int step;      /* the first that it stands for */
    int offset;    /* of that step's index from the loop's */
    IntVec rounds; /* the loop's indices at which it runs */
} Looped;

typedef struct {
    int first, count; /* among the steps */
    IntVec rounds;    /* none if they are not a loop */
    Vec(Looped) body;
} Stretch;

typedef Vec(Stretch) Stretches;

Stretches find_loops(Arena *arena, const Shaped *steps, int count);
/* As tcc_listing.h reads them. */
const char *indices_text(Arena *arena, const IntVec *indices);

typedef struct {
    const char *what;
    const char *const *names;
    int count;
} NamedUse;

typedef struct {
    const char *name, *usual;
} Stray;

typedef Vec(Stray) Strays;

/* Names that stand where like uses have those of a series, each with the one that the series then lacks. */
Strays find_strays(Arena *arena, const Series *series, const NamedUse *uses, int count);

typedef struct {
    const char *part; /* equal ones have one address */
    int microbatch;
} NamedTurn;

const char *turns_text(Arena *arena, const NamedTurn *turns, int count);

#endif
