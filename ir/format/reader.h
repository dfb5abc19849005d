/* What the parts of the reader share. A function that returns false has reported why, unless the cause is a name whose
 * own definition was reported: that is how one run gives several errors and no cascade. */
#ifndef TCC_IR_READER_H
#define TCC_IR_READER_H

#include "ir/format/read.h"
#include "lib/document.h"
#include "lib/map.h"
#include "lib/suggest.h"

enum { MAX_STAGES = 1024, MAX_TURNS = 1 << 20 }; /* the generated tables list each stage's every microbatch */
enum { MAX_RANKS = 65536, MAX_NAME_BYTES = 255, MAX_MESSAGE_BYTES = 1024, MAX_EXPRESSION_BYTES = 1024, BROKEN = -2 };

typedef enum { SIZE_UNSEEN, SIZE_OPEN, SIZE_KNOWN, SIZE_BROKEN } SizeState;

/* A name in `dims` or `floats`, or a mesh axis. */
typedef struct {
    const char *name;
    const Doc *definition;
    bool is_axis, is_float, varies /* at run time */;
    SizeState state;
    int64_t value;
    double number; /* of a float */
} NamedSize;

typedef struct {
    Arena *scratch; /* the document's: nothing in the graph may point into it */
    Diag *diag;
    Graph *graph;
    const Doc *nodes;
    Vec(NamedSize) sizes;
    Map size_names;
    Map values;  /* name to node, or BROKEN */
    Map outputs; /* the names so far */
    bool *aliased;
    int stage;           /* of the last node */
    Map formula_numbers; /* by the address of their text */
    Vec(const Doc *) formulas;
    const int64_t *run_time_sizes; /* for the dims with buckets, in place of the largest; or NULL */
    struct Sizing *sizing;
    int64_t varying_reads; /* of names whose size varies at run time */
    int64_t varying_terms; /* that have become nodes */
    bool reads_files, needs_hints, saw_internal, saw_grad;
} Reader;

#define FAIL(doc, ...) error_at(reader->diag, (doc)->pos, __VA_ARGS__)

/* read.c */
bool check_version(Reader *reader, const Doc *version);
struct GraphSource;
Graph *reread(Arena *arena, const struct GraphSource *source, const int64_t *sizes, Diag *diag);

/* read_buckets.c */
void read_buckets(Reader *reader);
bool probe_graph(Arena *arena, struct Sizing *sizing, Diag *diag);

/* include.c, expand.c, formula.c. Each gives NULL after an error. */
const Doc *include_files(Reader *reader, const Doc *root);
/* A document with plain inputs, nodes, outputs and checks, though nodes may be nested. */
const Doc *expand_graph(Reader *reader, const Doc *root);
const Doc *read_formula(Reader *reader, const Doc *doc);
const char *sign_of(const Doc *op); /* of one that has a sign in formulas */

/* read_number.c */
void resolve_floats(Reader *reader);
bool read_float(Reader *reader, const Doc *doc, double *value);
bool read_any_float(Reader *reader, const Doc *doc, double *value); /* it may depend on sizes at run time */
Doc integer_doc(Reader *reader, Pos pos, int64_t value);
/* These report nothing. A formula of numbers, sizes and floats is a number too. */
bool as_number(Reader *reader, const Doc *doc, Doc *number);
bool is_varying_number(Reader *reader, const Doc *doc); /* at run time */
bool fold_numbers(Reader *reader, const Doc *op, const Doc *args, int count, Doc *result);
/* The nodes that compute a varying number in f32, or BROKEN. */
int add_varying_float(Reader *reader, const Doc *doc, const Node *user);

/* read_size.c */
size_t size_name_length(const char *text);
bool report_unknown_size(Reader *reader, const Doc *doc, const char *name);
bool define_size(Reader *reader, const Doc *name, const Doc *definition, bool is_axis);
void resolve_sizes(Reader *reader);
bool read_integer(Reader *reader, const Doc *doc, int64_t *value);
bool read_bounded(Reader *reader, const Doc *doc, const char *what, int64_t least, int64_t most, int64_t *value);

/* read_value.c */
bool expect(Reader *reader, const Doc *doc, DocKind kind, const char *what);
const Doc *require(Reader *reader, const Doc *map, const char *key, const char *what);
/* `keys` ends with NULL. */
bool check_keys(Reader *reader, const Doc *map, const char *const *keys, const char *what);
bool is_among(const char *word, const char *const *words);
bool is_ignored_key(const char *key);
/* The index of the word among `choices`, which end with NULL; or -1. */
int read_choice(Reader *reader, const Doc *doc, const char *const *choices, const char *what);
const char *read_name(Reader *reader, const Doc *doc);
bool read_bool(Reader *reader, const Doc *doc, const char *what, bool *value);
/* A float is not yet rounded. */
bool read_scalar(Reader *reader, const Doc *doc, Dtype dtype, Scalar *value);
bool read_dtype(Reader *reader, const Doc *doc, Dtype *dtype);
/* With `unknown`, one size may be -1, and its dim is stored there. */
bool read_shape(Reader *reader, const Doc *doc, int max_rank, int *unknown, Shape *shape);
bool check_elements(Reader *reader, Pos pos, const Shape *shape, int max_rank);
bool read_dim(Reader *reader, const Doc *doc, int rank, int *dim);
/* Distinct dims, in the order given. Returns how many, or -1. */
int read_dims(Reader *reader, const Doc *doc, int rank, int8_t *dims);
/* An axis or a list of them. `used` has a bit for each axis that is taken, and gains these. */
bool read_axes(Reader *reader, const Doc *doc, unsigned *used, AxisList *axes);
int find_value(Reader *reader, const Doc *name);
/* Binds the name, to BROKEN if its definition failed. */
void define_value(Reader *reader, const Doc *name, int node);

/* read_port.c */
void read_input(Reader *reader, const Doc *doc);
void read_output(Reader *reader, const Doc *doc);
void read_check(Reader *reader, const Doc *doc);
bool read_sharding(Reader *reader, const Doc *map, int rank, DeclaredSharding *sharding);
bool check_balance(Reader *reader, const DeclaredSharding *sharding, const Shape *shape);

/* read_callee.c */
bool read_callee(Reader *reader, const Doc *doc, Attrs *attrs);
bool check_call_sizes(Reader *reader, const Node *call); /* of all that it writes */

/* read_node.c, read_attributes.c */
void read_node(Reader *reader, const Doc *doc);
bool read_attributes(Reader *reader, const Doc *doc, int max_rank, Node *node, Attrs *attrs);

#endif
