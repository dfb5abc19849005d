/* What the printers of the header and the source have in common. */
#ifndef TCC_CODEGEN_EMIT_H
#define TCC_CODEGEN_EMIT_H

#include "codegen/plan.h"

enum { LONGEST_LINE = 160 };

uint64_t interface_fingerprint(const Plan *plan);
void emit_declarations(Text *out, const Plan *plan); /* the header, within its guard */
void emit_signature(Text *out, const Plan *plan);
/* A kernel that an earlier bucket has written is not written again. */
typedef struct {
    Map homes;                /* by a kernel's name and fingerprint: its place among the namespaces */
    Vec(const char *) spaces; /* the last is this bucket's */
} SharedKernels;

/* The kernels, and every table up to `stages`. Returns the fingerprint of the tables. */
uint64_t emit_stages(Text *out, const Plan *plan, SharedKernels *shared /* or NULL */);
const char *axes_initializer(Arena *arena, const AxisList *axes);
const char *extent_initializer(Arena *arena, const Extent *extent);
/* The hint, and a few digits that depend only on `content`. */
const char *name_by_content(Map *taken, const char *hint, const char *content);
const char *dtype_constant(Dtype dtype);

#endif
