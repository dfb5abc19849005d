/* Whole files, in and out. A path of "-" is a standard stream. */
#ifndef TCC_LIB_FILE_H
#define TCC_LIB_FILE_H

#include "lib/text.h"

/* Appends the file to `text`. False, with errno set, on failure: EFBIG if it is longer than `limit`. */
bool read_file(const char *path, size_t limit, Text *text);

/* A file's next contents, written beside it. Several can be staged before any of them takes its place. */
typedef struct {
    const char *path;
    char *temporary; /* NULL if there is nothing left to do */
} StagedFile;

/* Each returns false, with errno set, on failure. Contents that are already there are left alone, and what is not a
 * regular file is written at once. */
bool stage_file(Arena *arena, const char *path, const void *data, size_t size, StagedFile *staged);
bool commit_file(StagedFile *staged);
void discard_file(StagedFile *staged);
bool write_file(Arena *arena, const char *path, const void *data, size_t size);
bool make_directories(Arena *arena, const char *path, unsigned mode);

const char *base_name(const char *path);

#endif
