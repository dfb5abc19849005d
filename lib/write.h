/* Whole files, written so that a failure or an interrupt leaves all of them as they were. */
#ifndef TCC_LIB_WRITE_H
#define TCC_LIB_WRITE_H

#include "lib/text.h"

typedef struct {
    const char *path;
    Text text;
    bool makes_directories;
    bool removes; /* the file, once the others are written */
} NewFile;

/* Returns NULL, or with errno set the path that could not be written. Contents that are already there are left alone,
 * and a link stays a link. A stream, which cannot be taken back, is written once all files are ready to take their
 * places. */
const char *write_files(Arena *arena, const NewFile *files, int count);
bool write_file(Arena *arena, const char *path, const void *data, size_t size);

/* The descriptor that a name such as "-" or /dev/stdout stands for, or -1. */
int descriptor_of(const char *path);
/* Whether it is written to where it is, as a descriptor, a pipe or a device is, and not replaced. */
bool is_stream(const char *path);
/* Where a file of this name is, or would be made: the end of its chain of symbolic links. */
const char *follow_links(Arena *arena, const char *path);

#endif
