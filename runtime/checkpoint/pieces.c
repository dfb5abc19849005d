/* An input that the files hold in pieces, as they hold a layer's experts. In its name, `*` counts along the first dim,
 * and `{a,b}` lists what lies side by side along the second. So the pieces follow each other in row-major order. */
#include "runtime/checkpoint/checkpoint.h"

#include <stdio.h>
#include <string.h>

enum { MOST_NAME_BYTES = 255, MOST_DIGITS = 20 };

/* A name as `before*between{choices}after`. Without a list, it has one empty choice at its end. */
typedef struct {
    const char *star, *open, *choices, *after;
    int64_t choice_count;
} Pattern;

static Pattern pattern_of(const tcc_tensor *tensor) {
    const char *star = strchr(tensor->name, '*'), *end = strchr(tensor->name, '\0');
    if (!star || tensor->dims < 2 || end - tensor->name > MOST_NAME_BYTES) return (Pattern){0};
    const char *open = strchr(star, '{'), *close = open ? strchr(open, '}') : NULL;
    if (!close) return (Pattern){star, end, end, end, 1};
    Pattern pattern = {star, open, open + 1, close + 1, 1};
    for (const char *c = open; c < close; c++) pattern.choice_count += *c == ',';
    return pattern;
}

int64_t tcc_piece_count(const tcc_checkpoint *checkpoint, const tcc_tensor *tensor) {
    int64_t choices = pattern_of(tensor).choice_count;
    return choices && !tcc_checkpoint_find(checkpoint, tensor->name) ? tensor->shape[0] * choices : 0;
}

const tcc_stored *tcc_find_piece(const tcc_checkpoint *checkpoint, const tcc_tensor *tensor, int64_t index) {
    Pattern p = pattern_of(tensor);
    if (!p.choice_count) return NULL;
    const char *choice = p.choices;
    for (int64_t i = 0; i < index % p.choice_count; i++) choice += strcspn(choice, ",") + 1;
    char name[MOST_NAME_BYTES + MOST_DIGITS + 1];
    snprintf(name, sizeof name, "%.*s%lld%.*s%.*s%s", (int)(p.star - tensor->name), tensor->name,
             (long long)(index / p.choice_count), (int)(p.open - p.star - 1), p.star + 1, (int)strcspn(choice, ",}"),
             choice, p.after);
    const tcc_stored *piece = tcc_checkpoint_find(checkpoint, name);
    if (!piece) tcc_checkpoint_fail("no file holds the input '%s', or its piece '%s'", tensor->name, name);
    return piece;
}
