/* The evaluator's elementwise ops. An operand's error goes through an op by trying the op at both ends of its bound. */
#include "ir/evaluate/evaluator.h"

#include <float.h>
#include <string.h>

/* A result that may have gone either way at a step (a cast, a floor, a comparison) has a bound of this many steps, so
 * that several such steps, added as squares, are still covered. */
enum { STEPS = 3 };

static const struct {
    double unit, smallest, largest;
} formats[] = {[DT_F32] = {0x1p-24, 0x1p-149, FLT_MAX},
               [DT_BF16] = {0x1p-8, 0x1p-133, 0x1.fep127},
               [DT_F16] = {0x1p-11, 0x1p-24, 65504},
               [DT_F8E4M3] = {0x1p-4, 0x1p-9, INFINITY},
               [DT_F8E5M2] = {0x1p-3, 0x1p-16, INFINITY}};

double unit_roundoff(Dtype dtype) { return formats[dtype].unit; }

static double quadrature(double a, double b) { return !a || !b ? a + b : sqrt(a * a + b * b); }

static bool is_small_dyadic(double x) { return fabs(x) < 0x1p16 && x * 16 == floor(x * 16); }

void allow_rounding(Element *element, Dtype dtype, double partial_roundings) {
    double value = element->value.f, addends = element->addends;
    if (!isfinite(value)) {
        if (element->error) element->error = INFINITY;
        element->addends = 0;
        return;
    }
    bool parts_exact = !addends || (dtype == DT_F32 && is_small_dyadic(value) && is_small_dyadic(addends));
    if (!element->error && parts_exact && dtype_round(dtype, value) == value) return;
    double size = sqrt(value * value + partial_roundings * addends * addends) + element->error / BOUND_DEVIATIONS;
    double deviation = (formats[dtype].unit * size + formats[dtype].smallest) / sqrt(3);
    element->error = quadrature(element->error, BOUND_DEVIATIONS * deviation);
    /* `addends` is the usual size of a rank's part, and one that is a few times that may overflow on its way. */
    if (!(fabs(value) + 4 * addends + element->error <= formats[dtype].largest)) element->error = INFINITY;
}

static double real_op(Op op, double a, double b) {
    switch (op) {
    case OP_NEG: return -a;
    case OP_ABS: return fabs(a);
    case OP_SIGN: return a > 0 ? 1 : a < 0 ? -1 : 0;
    case OP_RELU: return a < 0 ? 0 : a;
    case OP_EXP: return exp(a);
    case OP_LOG: return log(a);
    case OP_SQRT: return sqrt(a);
    case OP_RSQRT: return 1 / sqrt(a);
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_TANH: return tanh(a);
    case OP_ERF: return erf(a);
    case OP_EXPM1: return expm1(a);
    case OP_LOG1P: return log1p(a);
    case OP_ERFC: return erfc(a);
    case OP_ASIN: return asin(a);
    case OP_ACOS: return acos(a);
    case OP_ASINH: return asinh(a);
    case OP_ACOSH: return acosh(a);
    case OP_ATAN2: return atan2(a, b);
    case OP_SIGMOID: return 1 / (1 + exp(-a));
    case OP_SILU: return a / (1 + exp(-a));
    case OP_GELU_ERF: return a / 2 * erfc(-a / sqrt(2));
    case OP_GELU_TANH: return a / 2 * (1 + tanh(sqrt(2 / M_PI) * (a + 0.044715 * a * a * a)));
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_ROUND: return nearbyint(a);
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_DIV: return a / b;
    case OP_MOD: return fmod(a, b) && (a < 0) != (b < 0) ? fmod(a, b) + b : fmod(a, b);
    case OP_POW: return pow(a, b);
    case OP_MAXIMUM: return isnan(a) || isnan(b) ? NAN : fmax(a, b);
    default: return isnan(a) || isnan(b) ? NAN : fmin(a, b);
    }
}

static double distance(double a, double b) {
    if (a == b || (isnan(a) && isnan(b))) return 0;
    return isfinite(a - b) ? fabs(a - b) : INFINITY;
}

/* How far the result moves when the operands move together by (da, db), either way. */
static double reach(Op op, double a, double b, double da, double db, double value) {
    if (!da && !db) return 0;
    return fmax(distance(real_op(op, a + da, b + db), value), distance(real_op(op, a - da, b - db), value));
}

static double carried_error(Op op, const Element *x, const Element *y, double value) {
    double a = x->value.f, b = y->value.f, ea = x->error, eb = y->error;
    if (isinf(ea) || isinf(eb)) return INFINITY;
    if (!ea && !eb) return 0;
    if ((op == OP_DIV || op == OP_MOD) && eb >= fabs(b) && eb) return INFINITY;
    if (op == OP_POW && ea >= fabs(a) && ea && (b < 0 || eb)) return INFINITY;
    if (op == OP_POW && a < 0 && eb) return INFINITY;                /* NaN, unless the power rounds to an integer */
    if (op == OP_ATAN2 && ea >= fabs(a) && b <= eb) return INFINITY; /* the sign of a zero decides */
    double by_a = reach(op, a, b, ea, 0, value), by_b = reach(op, a, b, 0, eb, value);
    switch (op) {
    case OP_SIN:
    case OP_COS: return ea < 0.5 ? by_a : fmin(ea, 2);
    case OP_SILU:
    case OP_GELU_ERF:
    case OP_GELU_TANH: return ea < 0.5 ? by_a : fmax(by_a, 0.3); /* the dip may lie between the ends */
    case OP_SIGN:
    case OP_FLOOR:
    case OP_CEIL:
    case OP_ROUND: return by_a ? fmax(by_a, STEPS) : 0;
    case OP_MOD:
        if (floor((a - ea) / (b - eb)) != floor((a + ea) / (b + eb)) ||
            floor((a - ea) / (b + eb)) != floor((a + ea) / (b - eb)))
            return STEPS * (fabs(b) + eb);
        break;
    case OP_MAXIMUM:
    case OP_MINIMUM: return reach(op, a, b, ea, eb, value);
    case OP_MUL: by_b = quadrature(by_b, ea * eb); break;
    default: break;
    }
    return fabs(a) == fabs(b) ? by_a + by_b : quadrature(by_a, by_b); /* equal operands are likely one value */
}

/* Library functions are within a few units in the last place; gelu loses more where 1 + erf(x) cancels. */
static double library_error(Op op, double a, double value) {
    bool is_gelu = op == OP_GELU_ERF || op == OP_GELU_TANH;
    bool is_exact = op_table[op].cost < 4 || op == OP_SQRT || op == OP_DIV || op == OP_MOD;
    return is_exact || !isfinite(value) ? 0 : 0x1p-20 * fabs(is_gelu ? a : value) + (value ? 0x1p-118 : 0);
}

static double carried_addends(Op op, const Element *x, const Element *y) {
    double a = x->addends, b = y->addends;
    if (!a && !b) return 0;
    switch (op) {
    case OP_NEG: return a;
    case OP_ADD:
    case OP_SUB: return fmax(fmax(a, fabs(x->value.f)), fmax(b, fabs(y->value.f)));
    case OP_MUL: return fmax(a * fabs(y->value.f), b * fabs(x->value.f));
    case OP_DIV: return a ? a / fabs(y->value.f) : 0;
    default: return 0;
    }
}

static Element real_element(Op op, Dtype dtype, const Element *a, const Element *b) {
    Element result = {.value.f = real_op(op, a->value.f, b->value.f), .addends = carried_addends(op, a, b)};
    result.error = quadrature(carried_error(op, a, b, result.value.f), library_error(op, a->value.f, result.value.f));
    bool only_picks = op == OP_NEG || op == OP_ABS || op == OP_RELU || op == OP_MAXIMUM || op == OP_MINIMUM;
    if (!only_picks || !result.error || !isfinite(result.value.f)) allow_rounding(&result, dtype, 1);
    return result;
}

static int64_t integer_op(Op op, int64_t a, int64_t b) {
    uint64_t ua = (uint64_t)a, ub = (uint64_t)b;
    bool rounds_down = (op == OP_DIV || op == OP_MOD) && b && b != -1 && a % b && (a < 0) != (b < 0);
    switch (op) {
    case OP_NEG: return (int64_t)-ua;
    case OP_ABS: return (int64_t)(a < 0 ? -ua : ua);
    case OP_SIGN: return a > 0 ? 1 : a < 0 ? -1 : 0;
    case OP_RELU: return max64(a, 0);
    case OP_ADD: return (int64_t)(ua + ub);
    case OP_SUB: return (int64_t)(ua - ub);
    case OP_MUL: return (int64_t)(ua * ub);
    case OP_DIV: return !b ? 0 : b == -1 ? (int64_t)-ua : a / b - rounds_down;
    case OP_MOD: return !b || b == -1 ? 0 : a % b + (rounds_down ? b : 0);
    case OP_BITWISE_AND: return a & b;
    case OP_BITWISE_OR: return a | b;
    case OP_BITWISE_XOR: return a ^ b;
    case OP_BITWISE_NOT: return ~a;
    case OP_SHIFT_LEFT: return ub < 64 ? (int64_t)(ua << ub) : 0;
    case OP_SHIFT_RIGHT: return a >> (ub < 64 ? ub : 63);
    case OP_NOT: return !a;
    case OP_OR:
    case OP_MAXIMUM: return max64(a, b);
    default: return min64(a, b);
    }
}

Element wrapped(Element x, Dtype dtype) {
    x.value.i = dtype_wrap(dtype, x.value.i);
    double low = (double)x.value.i - x.error, high = (double)x.value.i + x.error;
    bool may_wrap =
        low < fmax((double)dtype_lowest(dtype), -0x1p53) || high > fmin((double)dtype_highest(dtype), 0x1p53);
    if (x.error && may_wrap && dtype != DT_BOOL) x.error = INFINITY;
    return x;
}

static Element integer_element(Op op, Dtype dtype, const Element *a, const Element *b) {
    Element result = {.value.i = integer_op(op, a->value.i, b->value.i), .error = a->error + b->error};
    bool settled = (!a->error && a->value.i == (op == OP_OR)) || (!b->error && b->value.i == (op == OP_OR));
    if ((op == OP_AND || op == OP_OR) && settled) result.error = 0;
    bool jumps = op == OP_MUL || op == OP_DIV || op == OP_MOD || (op >= OP_BITWISE_AND && op <= OP_SHIFT_RIGHT);
    if (result.error && jumps) result.error = INFINITY;
    return wrapped(result, dtype);
}

static Element comparison(Op op, Dtype dtype, const Element *x, const Element *y) {
    double a = real_value(dtype, x->value), b = real_value(dtype, y->value), slack = x->error + y->error;
    bool real = dtype_is_float(dtype), equal = real ? a == b : x->value.i == y->value.i;
    bool less = real ? a < b : x->value.i < y->value.i, greater = real ? a > b : x->value.i > y->value.i;
    bool holds = op == OP_EQ ? equal
                 : op == OP_NE
                     ? !equal
                     : ((op == OP_LE || op == OP_GE) && equal) || (op == OP_LT || op == OP_LE ? less : greater);
    return (Element){.value.i = holds, .error = isinf(slack) || (slack && fabs(a - b) <= slack)};
}

static Element choice(Dtype dtype, const Element *condition, const Element *a, const Element *b) {
    Element result = condition->value.i ? *a : *b;
    double gap = condition->error ? distance(real_value(dtype, a->value), real_value(dtype, b->value)) : 0;
    if (condition->error) result.error = (dtype_is_float(dtype) ? STEPS : 1) * gap + fmax(a->error, b->error);
    if (dtype_is_half(dtype) && !result.error && !result.addends) allow_rounding(&result, dtype, 0);
    return result;
}

/* Floats are held as doubles here, so a key has all 64 bits. An f32's would round, and a maximum that has travelled
 * would no longer equal the element that it came from. */
static int64_t order_key(double x) {
    Scalar size = {.f = fabs(x)};
    return isnan(x) ? INT64_MAX : signbit(x) ? -1 - size.i : size.i;
}

static double from_key(int64_t key) { return copysign((Scalar){.i = key < 0 ? -1 - key : key}.f, (double)key); }

/* Stops at the infinities. */
static int64_t key_moved(int64_t key, double by) {
    double last = (double)order_key(INFINITY);
    return (int64_t)fmax(-last, fmin(last, (double)key + by));
}

static Element key_element(Op op, const Element *x) {
    if (op == OP_FROM_KEY) {
        double value = from_key(x->value.i), error = isinf(x->error) ? INFINITY : 0;
        for (int side = -1; side <= 1 && x->error; side += 2)
            error = fmax(error, distance(from_key(key_moved(x->value.i, side * x->error)), value));
        return (Element){.value.f = value, .error = error};
    }
    double key = (double)order_key(x->value.f);
    double error = fmax((double)order_key(x->value.f + x->error) - key, key - (double)order_key(x->value.f - x->error));
    return (Element){.value.i = order_key(x->value.f), .error = isinf(x->error) ? INFINITY : x->error ? error : 0};
}

Tensor elementwise(const Evaluator *e, Op op, const Tensor *args, int count) {
    static const Element nothing;
    if (op == OP_PHILOX) return random_words(e, args);
    Shape shape = {0};
    for (int i = 0; i < count; i++) broadcast_with(&shape, &args[i].shape);
    const Element *next[3] = {&nothing, &nothing, &nothing};
    int steps[3] = {0};
    for (int i = 0; i < count; i++) {
        steps[i] = tensor_size(&args[i]) > 1;
        next[i] = steps[i] ? broadcast_to(e, args[i], shape).elements : args[i].elements;
    }
    Dtype dtype = args[op == OP_WHERE].dtype;
    bool compares = op >= OP_EQ && op <= OP_GE, keyed = op == OP_ORDER_KEY || op == OP_FROM_KEY;
    Tensor result = new_tensor(e, compares ? DT_BOOL : !keyed ? dtype : op == OP_ORDER_KEY ? DT_I32 : DT_F32, shape);
    for (int64_t i = 0, n = tensor_size(&result); i < n; i++) {
        result.elements[i] = op == OP_WHERE          ? choice(dtype, next[0], next[1], next[2])
                             : compares              ? comparison(op, dtype, next[0], next[1])
                             : keyed                 ? key_element(op, next[0])
                             : dtype_is_float(dtype) ? real_element(op, dtype, next[0], next[1])
                                                     : integer_element(op, dtype, next[0], next[1]);
        for (int a = 0; a < 3; a++) next[a] += steps[a];
    }
    return result;
}

Tensor unary(const Evaluator *e, Op op, Tensor x) { return elementwise(e, op, &x, 1); }
Tensor binary(const Evaluator *e, Op op, Tensor a, Tensor b) { return elementwise(e, op, (Tensor[]){a, b}, 2); }
Tensor selected(const Evaluator *e, Tensor condition, Tensor a, Tensor b) {
    return elementwise(e, OP_WHERE, (Tensor[]){condition, a, b}, 3);
}

static int64_t truncated(double x, Dtype dtype) {
    int64_t least = dtype_lowest(dtype), most = dtype_highest(dtype);
    return isnan(x) ? 0 : x >= (double)most ? most : x <= (double)least ? least : (int64_t)x;
}

static Element to_integer(const Element *x, Dtype from, Dtype to) {
    double value = real_value(from, x->value);
    if (to == DT_BOOL)
        return (Element){.value.i = value != 0, .error = isinf(x->error) || (x->error && fabs(value) <= x->error)};
    if (!dtype_is_float(from)) return wrapped(*x, to);
    Element result = {.value.i = truncated(value, to)};
    for (int side = -1; side <= 1; side += 2)
        result.error =
            fmax(result.error, fabs((double)truncated(value + side * x->error, to) - (double)result.value.i));
    if (isinf(x->error)) result.error = INFINITY;
    return result;
}

static Element rounded(Element x, Dtype dtype) {
    double value = dtype_round(dtype, x.value.f), error = x.error;
    if (error && !isinf(error)) {
        double moved = fmax(distance(dtype_round(dtype, x.value.f + error), value),
                            distance(dtype_round(dtype, x.value.f - error), value));
        double step = fmin(moved, 2 * formats[dtype].unit * fabs(value) + formats[dtype].smallest);
        error = moved ? fmax(moved, quadrature(error, STEPS * step)) : 0;
    }
    return (Element){.value.f = value, .error = error};
}

/* A sum may have been rounded at each hop. A cast's result is a value of its dtype all the same. */
static Element rounded_in_parts(const Evaluator *e, Element x, Dtype dtype, bool soft) {
    allow_rounding(&x, dtype, e->hops / 2.0);
    double value = soft ? x.value.f : dtype_round(dtype, x.value.f);
    x.error += distance(value, x.value.f);
    x.value.f = value;
    return x;
}

Tensor converted(const Evaluator *e, Tensor x, Dtype dtype, bool soft) {
    Tensor result = new_tensor(e, dtype, x.shape);
    for (int64_t i = 0, n = tensor_size(&x); i < n; i++) {
        Element element = x.elements[i];
        if (!dtype_is_float(dtype)) {
            result.elements[i] = to_integer(&element, x.dtype, dtype);
            continue;
        }
        if (!dtype_is_float(x.dtype))
            element = (Element){.value.f = (double)element.value.i, .error = STEPS * element.error};
        if (!dtype_is_float(x.dtype) || (dtype == DT_F32 && !element.error)) allow_rounding(&element, DT_F32, 0);
        if (dtype == DT_F32)
            result.elements[i] = element;
        else if (dtype_is_fp8(dtype) || (!soft && !element.addends))
            result.elements[i] = rounded(element, dtype);
        else
            result.elements[i] = rounded_in_parts(e, element, dtype, soft);
    }
    return result;
}
