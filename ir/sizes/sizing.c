#include "ir/sizes/sizing.h"

#include <math.h>

void probe_sizes(const Sizing *sizing, int probe, int64_t *sizes) {
    for (int s = 0; s < sizing->count; s++)
        sizes[s] = sizing->corner[s] - (probe == probe_count(sizing) - 1 ? 2 : probe >> s & 1);
}

const char *sizes_text(Arena *arena, const Sizing *sizing, const int64_t *sizes) {
    Text text = {.arena = arena};
    for (int s = 0; s < sizing->count; s++)
        text_printf(&text, "%s%s = %lld", s ? ", " : "", sizing->sizes[s].name, (long long)sizes[s]);
    return text_string(&text);
}

Length dim_length(const Sizing *sizing, const Graph *const *probes, int node, int dim) {
    Length length = {{0}};
    for (int p = 0; p < probe_count(sizing); p++) length.at[p] = (double)graph_node(probes[p], node)->shape.dims[dim];
    return length;
}

bool length_varies(const Sizing *sizing, const Length *length) {
    for (int p = 1; p < probe_count(sizing); p++)
        if (length->at[p] != length->at[0]) return true;
    return false;
}

bool length_equal(const Sizing *sizing, const Length *a, const Length *b) {
    for (int p = 0; p < probe_count(sizing); p++)
        if (a->at[p] != b->at[p]) return false;
    return true;
}

double formula_at(const Sizing *sizing, const Formula *formula, const int64_t *sizes) {
    double sum = 0;
    for (int term = 0; term < 1 << sizing->count; term++) {
        double product = formula->terms[term];
        for (int s = 0; s < sizing->count; s++) product *= term >> s & 1 ? (double)sizes[s] : 1;
        sum += product;
    }
    return sum;
}

bool fit_formula(const Sizing *sizing, const Length *length, Formula *formula) {
    *formula = (Formula){{0}};
    double *terms = formula->terms;
    for (int i = 0; i < 1 << sizing->count; i++) terms[i] = length->at[i];
    for (int s = 0; s < sizing->count; s++)
        for (int i = 0; i < 1 << sizing->count; i++) {
            if (i >> s & 1) continue;
            terms[i | 1 << s] = terms[i] - terms[i | 1 << s];
            terms[i] -= terms[i | 1 << s] * (double)sizing->corner[s];
        }
    int64_t sizes[MAX_RUN_TIME_SIZES];
    bool fits = true;
    for (int p = 0; p < probe_count(sizing); p++) {
        probe_sizes(sizing, p, sizes);
        fits &= formula_at(sizing, formula, sizes) == length->at[p] && fabs(length->at[p]) < 0x1p53;
    }
    return fits;
}

int64_t padded_length(const Sizing *sizing, const Bucket *bucket, const Length *length, int parts) {
    Formula formula;
    int64_t most = 1, sizes[MAX_RUN_TIME_SIZES];
    fit_formula(sizing, length, &formula);
    for (int corner = 0; corner < 1 << sizing->count; corner++) {
        for (int s = 0; s < sizing->count; s++) sizes[s] = (corner >> s & 1 ? bucket->least : bucket->most)[s];
        most = max64(most, (int64_t)formula_at(sizing, &formula, sizes));
    }
    return round_up(most, parts);
}
