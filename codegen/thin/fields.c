#include "codegen/thin/fields.h"

#include <math.h>

enum { MOST_BITS = 32 };

static int64_t power(int exponent) { return (int64_t)1 << exponent; }

static Field bounded(Field f) {
    f.low = f.addend * power(f.scale);
    f.high = (f.addend + power(f.bits) - 1) * power(f.scale);
    return f;
}

static Field any_of(Dtype dtype) { return (Field){.low = dtype_lowest(dtype), .high = dtype_highest(dtype)}; }

static Field constant(int64_t value) {
    return value == (int32_t)value ? bounded((Field){true, .addend = value}) : any_of(DT_I64);
}

static bool is_constant(const Field *f) { return f->known && !f->bits; }
static bool is_signed(const Field *f) { return f->flip && f->flip == power(f->bits - 1) && f->addend == -f->flip; }
/* Its value's own bits are those of the word. */
static bool is_bare(const Field *f) { return f->known && f->bits && (is_signed(f) || (!f->flip && !f->addend)); }

static Field with_bits(Field f, int bits, bool sign) {
    f.bits = bits;
    f.flip = sign ? power(bits - 1) : 0;
    f.addend = -f.flip;
    return bounded(f);
}

/* As if it had been converted to an integer of `bits`. */
static Field truncated(Field f, int bits, bool sign) {
    Field any = {.low = sign ? -power(bits - 1) : 0, .high = power(bits - sign) - 1};
    if (f.low >= any.low && f.high <= any.high) return f;
    return is_bare(&f) && f.scale < bits && f.bits + f.scale >= bits ? with_bits(f, bits - f.scale, sign) : any;
}

static Field in_dtype(Field f, Dtype dtype) {
    return dtype == DT_I64 ? f : truncated(f, 8 * dtype_bytes(dtype), dtype != DT_U8);
}

static Field shifted_right(Field f, int count) {
    int dropped = (int)max64(count - f.scale, 0);
    if (!is_bare(&f) || dropped >= f.bits) return (Field){.low = f.low >> count, .high = f.high >> count};
    f.shift += dropped;
    f.scale -= count - dropped;
    return with_bits(f, f.bits - dropped, is_signed(&f));
}

static Field shifted_left(Field f, int count) {
    if (!is_bare(&f) || f.bits + f.scale + count > 60) return any_of(DT_I64);
    f.scale += count;
    return bounded(f);
}

static Field masked(Field f, int64_t mask) {
    if (mask <= 0) return any_of(DT_I64);
    int zeros = __builtin_ctzll((uint64_t)mask), ones = __builtin_popcountll((uint64_t)mask);
    if (mask >> zeros == power(ones) - 1) f = truncated(shifted_right(f, zeros), ones, false);
    return mask >> zeros == power(ones) - 1 && is_bare(&f) ? shifted_left(f, zeros) : (Field){.high = mask};
}

static Field sum(Field a, Field b, int sign) {
    if (a.known && !a.scale && is_constant(&b)) {
        a.addend += sign * b.addend;
        return bounded(a);
    }
    if (min64(a.low, b.low) < INT32_MIN || max64(a.high, b.high) > INT32_MAX) return any_of(DT_I64);
    return (Field){.low = a.low + (sign > 0 ? b.low : -b.high), .high = a.high + (sign > 0 ? b.high : -b.low)};
}

static Field of_op(Op op, Field a, Field b) {
    bool commutes = op == OP_ADD || op == OP_MUL || op == OP_BITWISE_AND || op == OP_BITWISE_XOR;
    if (commutes && is_constant(&a) && !is_constant(&b)) return of_op(op, b, a);
    if (op == OP_ADD || op == OP_SUB) return sum(a, b, op == OP_ADD ? 1 : -1);
    if (!is_constant(&b)) return any_of(DT_I64);
    int64_t c = b.addend;
    bool is_count = c >= 0 && c<MOST_BITS, is_power = c> 0 && !(c & (c - 1));
    if (op == OP_MUL && is_constant(&a)) return constant(a.addend * c);
    if (op == OP_BITWISE_AND) return masked(a, c);
    if (op == OP_MOD && is_power) return masked(a, c - 1);
    if (op == OP_SHIFT_RIGHT && is_count) return shifted_right(a, (int)c);
    if (op == OP_DIV && is_power) return shifted_right(a, __builtin_ctzll((uint64_t)c));
    if (op == OP_SHIFT_LEFT && is_count) return shifted_left(a, (int)c);
    if (op != OP_BITWISE_XOR || !a.known || a.scale || a.addend || c < 0 || c >= power(a.bits)) return any_of(DT_I64);
    a.flip ^= c;
    return a;
}

static Field field_of(const Weights *weights, const Field *fields, int index) {
    const Expr *expr = &weights->body->exprs.items[index];
    int bytes = dtype_bytes(expr->dtype), at = weights->lane_of[index] * bytes;
    if (expr->kind == EXPR_CONSTANT) return constant(expr->constant.i);
    if (expr->kind == EXPR_INDEX && !expr->index->count) return constant(expr->index->constant);
    if (weights->vector_of[index] >= 0 && bytes <= 4)
        return with_bits((Field){true, weights->vector_of[index], at / 4, .shift = at % 4 * 8}, 8 * bytes,
                         expr->dtype != DT_U8);
    if (expr->kind == EXPR_OP && expr->op != OP_WHERE && expr->args[1] != NO_EXPR) {
        /* An 8-bit op is computed in 32 bits, and wrapped by the expression after it. */
        Field result = of_op(expr->op, fields[expr->args[0]], fields[expr->args[1]]);
        return in_dtype(result, expr->dtype == DT_I64 ? DT_I64 : DT_I32);
    }
    bool converts = expr->kind == EXPR_CONVERT || expr->kind == EXPR_ROUND;
    if (converts && dtype_is_integer(weights->body->exprs.items[expr->args[0]].dtype))
        return in_dtype(fields[expr->args[0]], expr->dtype);
    return any_of(expr->kind == EXPR_LOAD || converts ? expr->dtype : DT_I64);
}

/* A float that is a small whole number, which no dtype would round. */
static Field whole_float(const Field *fields, const Expr *expr) {
    enum { MOST = 256 };
    Field f = any_of(DT_I64);
    if (expr->kind == EXPR_CONSTANT && fabs(expr->constant.f) <= MOST && expr->constant.f == floor(expr->constant.f))
        f = constant((int64_t)expr->constant.f);
    if (expr->kind == EXPR_CONVERT || (expr->kind == EXPR_ROUND && dtype_is_half(expr->dtype)))
        f = fields[expr->args[0]];
    if (expr->kind == EXPR_OP && (expr->op == OP_ADD || expr->op == OP_SUB))
        f = of_op(expr->op, fields[expr->args[0]], fields[expr->args[1]]);
    return f.known && f.low >= -MOST && f.high <= MOST ? f : any_of(DT_I64);
}

Field *find_fields(Arena *arena, const Weights *weights) {
    Field *fields = arena_array(arena, Field, weights->body->exprs.count);
    for (int i = 0; i < weights->body->exprs.count; i++) {
        const Expr *expr = &weights->body->exprs.items[i];
        fields[i] = dtype_is_float(expr->dtype) ? whole_float(fields, expr)
                    : expr->dtype == DT_BOOL    ? any_of(DT_BOOL)
                                                : field_of(weights, fields, i);
    }
    return fields;
}
