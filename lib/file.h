/* Reading whole files, and paths. A path of "-" is standard input. write.h writes them. */
#ifndef TCC_LIB_FILE_H
#define TCC_LIB_FILE_H

#include "lib/text.h"

/* Appends the file to `text`. False, with errno set, on failure: EFBIG if it is longer than `limit`. */
bool read_file(const char *path, size_t limit, Text *text);

/* Returns whether `done` and the closing succeeded, with errno that of the first failure. */
bool close_after(int file, bool done);
bool make_directories(Arena *arena, const char *path, unsigned mode);

const char *base_name(const char *path);

#endif
