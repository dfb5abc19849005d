/* Keeps a signal that ends the program from leaving temporary files, or a child, behind. */
#ifndef TCC_LIB_INTERRUPT_H
#define TCC_LIB_INTERRUPT_H

#include <stdbool.h>
#include <sys/types.h>

/* A file or an empty directory, or with `has_files` a directory and the files in it. */
typedef struct Temporary {
    const char *path;
    bool has_files;
    struct Temporary *earlier;
} Temporary;

/* From now until one of the two calls below, the program's end removes it. It must stay where it is so long. */
void track_temporary(Temporary *temporary);
void keep_temporary(Temporary *temporary);
void remove_temporary(Temporary *temporary);

/* The process that gets the signal too, and is waited for; or 0. */
void track_child(pid_t child);

/* A signal that comes between these takes effect at the end. They may nest. */
void hold_interrupts(void);
void allow_interrupts(void);

#endif
