/* Writes what the problems of all attention kernels have. tcc_scores.cuh lists it. */
#ifndef TCC_CODEGEN_ATTENTION_PROBLEM_H
#define TCC_CODEGEN_ATTENTION_PROBLEM_H

#include "codegen/attention/attention.h"
#include "codegen/emit/writer.h"

extern const char *const attend_tensor_names[AT_TENSORS];
static inline const char *truth(bool x) { return x ? "true" : "false"; }

void emit_sizes(Writer *w, const Attention *a);
void emit_address(Writer *w, const Attention *a, AttendTensor tensor);
void emit_corner(Writer *w, const Attention *a, AttendTensor tensor, const Boxes *boxes);
void emit_scores(Writer *w, const Body *scores);

#endif
