#include "ir/sizes/padded.h"

static bool is_settled(const Padder *p, int size) { return p->bucket->least[size] == p->bucket->most[size]; }

/* With the sizes of which this bucket has only one filled in. Returns whether any others remain. */
static bool formula_in_bucket(const Padder *p, const Length *length, Formula *formula) {
    bool remains = false;
    fit_formula(p->sizing, length, formula);
    for (int term = (1 << p->sizing->count) - 1; term; term--) {
        int s = 0;
        while (s < p->sizing->count && !(term >> s & 1 && is_settled(p, s))) s++;
        remains |= s == p->sizing->count && formula->terms[term];
        if (s == p->sizing->count) continue;
        formula->terms[term & ~(1 << s)] += formula->terms[term] * (double)p->bucket->most[s];
        formula->terms[term] = 0;
    }
    return remains;
}

static int number(Builder *b, Dtype dtype, double value) {
    return dtype == DT_F32 ? build_number(b, dtype, value) : build_integer(b, dtype, (int64_t)value);
}

int build_length(Padder *p, const Length *length, Dtype dtype) {
    Builder *b = &p->b;
    Formula formula;
    formula_in_bucket(p, length, &formula);
    int sum = NO_NODE;
    for (int term = (1 << p->sizing->count) - 1; term >= 0; term--) {
        if (!formula.terms[term] && (term || sum != NO_NODE)) continue;
        int product = number(b, dtype, formula.terms[term]);
        for (int s = 0; s < p->sizing->count; s++)
            if (term >> s & 1)
                product = build_binary(
                    b, OP_MUL, build_cast(b, build_reshape(b, build_slice(b, p->sizes, 0, s, 1), (Shape){0}), dtype),
                    product);
        sum = sum == NO_NODE ? product : build_binary(b, OP_ADD, sum, product);
    }
    return sum;
}

const PaddedDim *dim_of_digits(Padder *p, const Digit *digits, int count) {
    PaddedDim *dim = arena_new(p->scratch, PaddedDim);
    dim->padded = 1;
    for (int i = 0; i < MAX_PROBES; i++) dim->length.at[i] = 1;
    FOR_EACH_OF (digit, digits, count) {
        bool varies = length_varies(p->sizing, &digit->length);
        Digit *last = dim->digits.count ? &dim->digits.items[dim->digits.count - 1] : NULL;
        bool joins = !varies && last && !length_varies(p->sizing, &last->length);
        for (int i = 0; i < MAX_PROBES; i++) {
            dim->length.at[i] *= digit->length.at[i];
            if (joins) last->length.at[i] *= digit->length.at[i];
        }
        dim->padded *= digit->padded, dim->varies |= varies;
        if (joins)
            last->padded *= digit->padded;
        else if (varies || digit->padded > 1)
            vec_push(p->scratch, &dim->digits, *digit);
    }
    return dim;
}

const PaddedDim *simple_dim(Padder *p, const Length *length, int parts) {
    int64_t padded =
        length_varies(p->sizing, length) ? padded_length(p->sizing, p->bucket, length, parts) : (int64_t)length->at[0];
    return dim_of_digits(p, &(Digit){*length, padded, length_varies(p->sizing, length) ? parts : 0}, 1);
}

static const PaddedDim *find_usual(const Padder *p, const Length *length) {
    FOR_EACH (dim, p->usual)
        if (length_equal(p->sizing, &(*dim)->length, length)) return *dim;
    return NULL;
}

const PaddedDim *usual_dim(Padder *p, const Length *length) {
    return find_usual(p, length) ? find_usual(p, length) : simple_dim(p, length, 1);
}

void make_usual(Padder *p, const PaddedDim *dim) {
    if (!find_usual(p, &dim->length)) vec_push(p->scratch, &p->usual, dim);
}

bool is_compact(const PaddedDim *dim) {
    const Digit *digits = dim->digits.items;
    return !dim->varies ||
           (digits->parts == 1 && (dim->digits.count == 1 || (dim->digits.count == 2 && digits[1].parts == 0)));
}

bool padded_alike(const Padder *p, const PaddedDim *a, const PaddedDim *b) {
    if (a->padded != b->padded) return false;
    if (is_compact(a) && is_compact(b)) return true;
    for (int i = 0; i < a->digits.count; i++)
        if (a->digits.count != b->digits.count || a->digits.items[i].parts != b->digits.items[i].parts ||
            !length_equal(p->sizing, &a->digits.items[i].length, &b->digits.items[i].length))
            return false;
    return true;
}

static bool is_full(const Padder *p, const PaddedDim *dim) {
    Formula formula;
    FOR_EACH (digit, dim->digits)
        if (formula_in_bucket(p, &digit->length, &formula) || formula.terms[0] != (double)digit->padded) return false;
    return true;
}

static int block_of(Padder *p, const Digit *digit, int length) {
    return build_with_integer(&p->b, OP_DIV, build_with_integer(&p->b, OP_ADD, length, digit->parts - 1), digit->parts);
}

static int both(Builder *b, int x, int y) { return x == NO_NODE ? y : build_binary(b, OP_AND, x, y); }

/* The index is right only where *is_real. */
static int unpadded(Padder *p, const PaddedDim *dim, int position, int *is_real) {
    Builder *b = &p->b;
    int index = NO_NODE;
    int64_t inner = dim->padded;
    *is_real = NO_NODE;
    FOR_EACH (digit, dim->digits) {
        int own = (inner /= digit->padded) > 1 ? build_with_integer(b, OP_DIV, position, inner) : position;
        int length = build_length(p, &digit->length, DT_I32);
        if (digit > dim->digits.items) own = build_with_integer(b, OP_MOD, own, digit->padded);
        if (digit->parts > 1) {
            int block = block_of(p, digit, length),
                within = build_with_integer(b, OP_MOD, own, digit->padded / digit->parts);
            *is_real = both(b, *is_real, build_binary(b, OP_LT, within, block));
            own = build_binary(
                b, OP_ADD,
                build_binary(b, OP_MUL, build_with_integer(b, OP_DIV, own, digit->padded / digit->parts), block),
                within);
        }
        if (digit->parts) *is_real = both(b, *is_real, build_binary(b, OP_LT, own, length));
        index = index == NO_NODE ? own : build_binary(b, OP_ADD, build_binary(b, OP_MUL, index, length), own);
    }
    return index;
}

int index_at(Padder *p, const PaddedDim *dim, int position) {
    int is_real;
    return is_compact(dim) || is_full(p, dim) ? position : unpadded(p, dim, position, &is_real);
}

static int positions(Padder *p, const PaddedDim *dim) { return build_iota(&p->b, DT_I32, SHAPE(dim->padded), 0); }

int all_indices(Padder *p, const PaddedDim *dim) { return index_at(p, dim, positions(p, dim)); }

int real_elements(Padder *p, const PaddedDim *dim) {
    int is_real = NO_NODE;
    if (dim->varies && !is_full(p, dim)) unpadded(p, dim, positions(p, dim), &is_real);
    return is_real;
}

/* A flattened tensor may hold one size twice, which no formula can. */
static int whole_length(Padder *p, const PaddedDim *dim, Dtype dtype) {
    if (fit_formula(p->sizing, &dim->length, &(Formula){{0}})) return build_length(p, &dim->length, dtype);
    int product = build_integer(&p->b, dtype, 1);
    FOR_EACH (digit, dim->digits)
        product = build_binary(&p->b, OP_MUL, product, build_length(p, &digit->length, dtype));
    return product;
}

int position_of(Padder *p, const PaddedDim *dim, int index) {
    Builder *b = &p->b;
    if (dtype_of(b, index) != DT_I64) index = build_cast(b, index, DT_I32);
    int inside = both(b, build_with_integer(b, OP_GE, index, 0),
                      build_binary(b, OP_LT, index, whole_length(p, dim, dtype_of(b, index))));
    int rest = build_cast(b, index, DT_I32), position = rest;
    int64_t inner = 1;
    for (int i = dim->digits.count - 1; i >= 0 && !is_compact(dim); inner *= dim->digits.items[i--].padded) {
        const Digit *digit = &dim->digits.items[i];
        int length = build_length(p, &digit->length, DT_I32), own = i ? build_binary(b, OP_MOD, rest, length) : rest;
        rest = build_binary(b, OP_DIV, rest, length);
        if (digit->parts > 1) {
            int block = block_of(p, digit, length), part = build_binary(b, OP_DIV, own, block);
            own = build_binary(b, OP_ADD, build_with_integer(b, OP_MUL, part, digit->padded / digit->parts),
                               build_binary(b, OP_MOD, own, block));
        }
        position = i == dim->digits.count - 1
                       ? own
                       : build_binary(b, OP_ADD, build_with_integer(b, OP_MUL, own, inner), position);
    }
    return build_where(b, inside, position, build_integer(b, DT_I32, -1));
}

int with_padding(Padder *p, const Padded *x, uint32_t dims, int fill) {
    int is_real = NO_NODE, rank = shape_of(&p->b, x->node).rank;
    for (int d = 0; d < rank; d++) {
        int own = dims >> d & 1 ? real_elements(p, x->dims[d]) : NO_NODE;
        if (own != NO_NODE) is_real = both(&p->b, is_real, build_along(&p->b, own, d, rank));
    }
    return is_real == NO_NODE ? x->node : build_where(&p->b, is_real, x->node, fill);
}

int laid_out_as(Padder *p, const Padded *x, int dim, const PaddedDim *as, int offset, int otherwise) {
    Builder *b = &p->b;
    int wanted = all_indices(p, as);
    if (offset != NO_NODE) wanted = build_binary(b, OP_ADD, wanted, offset);
    int from = position_of(p, x->dims[dim], wanted), taken = build_take(b, x->node, from, dim);
    if (otherwise == NO_NODE) return taken;
    return build_where(b, build_along(b, build_with_integer(b, OP_GE, from, 0), dim, shape_of(b, taken).rank), taken,
                       otherwise);
}
