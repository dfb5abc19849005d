/* A random number is an elementwise function of its seed, its stream and its own place, which comes from iotas. So no
 * later pass knows of randomness: any rank, kernel or recomputed copy that makes an element makes the same one. */
#include "ir/rewrite/random.h"

#include <math.h>

/* Row-major over the dims along which the seed and the stream are constant. `keyed` is their shapes, broadcast. */
static int build_counter(Builder *b, const Shape *shape, Shape keyed, int64_t words) {
    int counter = build_integer(b, DT_I64, 0);
    for (int d = shape->rank - 1, own = keyed.rank - 1; d >= 0; d--, own--) {
        if (shape->dims[d] == 1 || (own >= 0 && keyed.dims[own] > 1)) continue;
        int i = build_along(b, build_iota(b, DT_I64, SHAPE(shape->dims[d]), 0), d, shape->rank);
        counter = build_binary(b, OP_ADD, counter, build_with_integer(b, OP_MUL, i, words));
        words *= shape->dims[d];
    }
    return counter;
}

static int build_word(Builder *b, int seed, int stream, int counter) {
    Shape shape = shape_broadcast(shape_broadcast(shape_of(b, seed), shape_of(b, stream)), shape_of(b, counter));
    return build_node(b, OP_PHILOX, DT_I64, shape, 3, (int[]){seed, stream, counter}, NULL);
}

/* In [0, 1), exactly. */
static int uniform(Builder *b, int word) {
    int top = build_cast(b, build_with_integer(b, OP_SHIFT_RIGHT, word, 8), DT_I32);
    return build_with_number(b, OP_MUL, build_cast(b, top, DT_F32), 0x1p-24);
}

/* In (0, 1], and finest near 0. */
static int positive_fraction(Builder *b, int word) {
    return build_with_number(b, OP_MUL, build_with_number(b, OP_ADD, build_cast(b, word, DT_F32), 0.5), 0x1p-32);
}

/* Never 0, and finest there, since the smallest wins when classes are drawn by a race. */
static int exponential(Builder *b, int word) {
    int fraction = build_with_number(b, OP_MINIMUM, positive_fraction(b, word), 1 - 0x1p-24);
    return build_unary(b, OP_NEG, build_unary(b, OP_LOG1P, build_unary(b, OP_NEG, fraction)));
}

/* Box and Muller's. */
static int normal(Builder *b, int first, int second) {
    int square = build_with_number(b, OP_MUL, build_unary(b, OP_LOG, positive_fraction(b, first)), -2);
    int radius = build_unary(b, OP_SQRT, square), angle = build_with_number(b, OP_MUL, uniform(b, second), 2 * M_PI);
    return build_binary(b, OP_MUL, radius, build_unary(b, OP_COS, angle));
}

int build_random(Builder *b, const Node *node, int seed, int stream) {
    Distribution distribution = node->attrs->distribution;
    Shape keyed = shape_broadcast(shape_of(b, seed), shape_of(b, stream));
    int counter = build_counter(b, &node->shape, keyed, distribution == RANDOM_NORMAL ? 2 : 1);
    int x = build_word(b, seed, stream, counter);
    if (distribution == RANDOM_UNIFORM) x = uniform(b, x);
    if (distribution == RANDOM_EXPONENTIAL) x = exponential(b, x);
    if (distribution == RANDOM_NORMAL)
        x = normal(b, x, build_word(b, seed, stream, build_with_integer(b, OP_ADD, counter, 1)));
    return build_reshape(b, x, node->shape);
}
