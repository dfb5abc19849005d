/* What the JSON and the YAML parser share. */
#ifndef TCC_LIB_DOCUMENT_PARSER_H
#define TCC_LIB_DOCUMENT_PARSER_H

#include "lib/document.h"

/* Both read diag->source, which is valid UTF-8. `bad_syntax` tells text that is not JSON from JSON that is refused. */
const Doc *parse_json(Arena *arena, Diag *diag, bool *bad_syntax);
const Doc *parse_yaml(Arena *arena, Diag *diag);

/* Types an unquoted scalar by its text, as YAML 1.2's core schema does. */
void resolve_scalar(Doc *doc);
bool check_unique_keys(const Doc *map, Diag *diag);
/* `depth` collections are open; the innermost has `items`, and the document `values`. */
bool check_limits(Diag *diag, Pos pos, int depth, int64_t items, int64_t values);
/* Moves `pos` over the text. */
void advance(Pos *pos, const char *from, const char *to);

#endif
