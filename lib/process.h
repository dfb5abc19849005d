/* Runs other programs, never through a shell. */
#ifndef TCC_LIB_PROCESS_H
#define TCC_LIB_PROCESS_H

#include "lib/text.h"

typedef Vec(const char *) Words;

#define ADD_WORDS(arena, words, ...) add_words(arena, words, (const char *const[]){__VA_ARGS__, NULL})
void add_words(Arena *arena, Words *words, const char *const *more);
/* Adds each word of `text`, which spaces part. */
void add_split(Arena *arena, Words *words, const char *text);

enum { CANNOT_START = 127, KILLED_BY = 128 };
/* Returns the exit status, CANNOT_START with errno set, or KILLED_BY plus a signal. The program's standard output is
 * added to `output`, and so is its standard error if `with_errors`. */
int run_program(const Words *command, Text *output, bool with_errors);

/* The file that a command's name stands for, by PATH; NULL if there is none. */
const char *find_program(Arena *arena, const char *name);

#endif
