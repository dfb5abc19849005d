/* What names mean while functions and repeats are expanded. */
#ifndef TCC_IR_SCOPE_H
#define TCC_IR_SCOPE_H

#include "ir/format/reader.h"

typedef Vec(Doc) Docs;

/* A parameter, an index or a carried value. Only its use shows which of its two readings is meant. */
typedef struct Binding {
    const char *name;
    Doc operand, setting;
    const struct Binding *next;
} Binding;

typedef struct Scope {
    const char *prefix; /* of the names that are defined here: the call's name and a dot */
    const Binding *bindings;
    const Doc *function; /* that this is a call of, or NULL */
    const struct Scope *caller;
    int origin; /* of the places in it; 0 outside all calls and repeats, where a place keeps its own */
    int depth;
    int first_own; /* among the definitions. A call that is a function's last node has that function's prefix too */
} Scope;

enum { INPUTS, NODES, OUTPUTS, CHECKS, LISTS };

typedef struct {
    Reader *reader;
    const Doc *functions;
    Map function_numbers;
    Map defined;                /* whole names, to their place in `meanings` */
    Vec(const char *) meanings; /* in order of definition: the value that a name is another name of, or NULL */
    Docs lists[LISTS];
    int nodes;    /* nested ones too */
    int64_t work; /* keys and values that were made, and rounds */
    bool stopped; /* by a limit */
} Expansion;

Pos place_in(const Scope *scope, const Doc *doc);
Doc text_at(Pos pos, const char *text);
bool spend(Expansion *x, Pos pos, int64_t work);
const Binding *bind(Expansion *x, const Binding *others, const char *name, Doc operand, Doc setting);

/* With what is in braces filled in. */
Doc interpolated(Expansion *x, const Scope *scope, const Doc *doc);
/* The whole name of something that is defined in this scope. */
Doc own_name(Expansion *x, const Scope *scope, const Doc *doc);
/* The same for an input or a node, which nothing could read if a binding hid it. */
Doc value_name(Expansion *x, const Scope *scope, const Doc *doc);
/* `meaning` is the whole name of the value that this is another name of, or NULL. */
void define_name(Expansion *x, const Doc *name, const char *meaning);
bool is_defined(const Expansion *x, const Doc *name);

/* A name or a number in `args`; and an attribute, a shape or a sharding. */
Doc as_operand(Expansion *x, const Scope *scope, const Doc *doc);
Doc as_setting(Expansion *x, const Scope *scope, const Doc *doc);

#endif
