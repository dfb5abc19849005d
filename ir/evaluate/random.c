/* The evaluator's random numbers, from their definition in docs/graph-format.md. */
#include "ir/evaluate/evaluator.h"

#include <string.h>

static uint32_t philox_word(uint64_t seed, uint64_t stream, uint64_t number) {
    static const uint64_t multipliers[] = {0xD2511F53, 0xCD9E8D57};
    static const uint32_t bumps[] = {0x9E3779B9, 0xBB67AE85};
    uint32_t key[] = {(uint32_t)seed, (uint32_t)(seed >> 32)};
    uint32_t words[] = {(uint32_t)(number / 4), (uint32_t)(number / 4 >> 32), (uint32_t)stream,
                        (uint32_t)(stream >> 32)};
    for (int round = 0; round < 10; round++) {
        uint32_t next[2][2];
        for (size_t half = 0; half < 2; half++) {
            uint64_t product = multipliers[1 - half] * words[2 - 2 * half];
            next[half][0] = (uint32_t)(product >> 32) ^ words[2 * half + 1] ^ key[half];
            next[half][1] = (uint32_t)product;
            key[half] += bumps[half];
        }
        memcpy(words, next, sizeof words);
    }
    return words[number % 4];
}

Tensor random_words(const Evaluator *e, const Tensor args[3]) {
    Shape shape = {0};
    const Element *given[3];
    for (int i = 0; i < 3; i++) broadcast_with(&shape, &args[i].shape);
    for (int i = 0; i < 3; i++) given[i] = broadcast_to(e, args[i], shape).elements;
    Tensor result = new_tensor(e, DT_I64, shape);
    for (int64_t i = 0, n = tensor_size(&result); i < n; i++) {
        const Element *seed = &given[0][i], *stream = &given[1][i], *counter = &given[2][i];
        result.elements[i].value.i =
            philox_word((uint64_t)seed->value.i, (uint64_t)stream->value.i, (uint64_t)counter->value.i);
        if (seed->error || stream->error || counter->error) result.elements[i].error = INFINITY;
    }
    return result;
}

/* Word number `which` of the `words` that each element has. */
static Tensor words_of(const Evaluator *e, const Node *node, const Tensor *args, int words, int which) {
    Shape counted = node->shape;
    for (int i = 0; i < 2; i++)
        for (int back = 1; back <= args[i].shape.rank; back++)
            if (args[i].shape.dims[args[i].shape.rank - back] > 1) counted.dims[counted.rank - back] = 1;
    Tensor counter = new_tensor(e, DT_I64, counted);
    for (int64_t i = 0, n = tensor_size(&counter); i < n; i++) counter.elements[i].value.i = i * words + which;
    return random_words(e, (Tensor[]){args[0], args[1], counter});
}

static Tensor with(const Evaluator *e, Op op, Tensor x, double number) {
    return binary(e, op, x, converted(e, real_scalar(e, number), DT_F32, true));
}

static Tensor uniform(Tensor words) {
    words.dtype = DT_F32;
    for (int64_t i = 0, n = tensor_size(&words); i < n; i++)
        words.elements[i].value.f = ldexp((double)(words.elements[i].value.i >> 8), -24);
    return words;
}

Tensor drawn(const Evaluator *e, const Node *node, const Tensor *args) {
    Distribution distribution = node->attrs->distribution;
    Tensor words = words_of(e, node, args, distribution == RANDOM_NORMAL ? 2 : 1, 0);
    if (distribution == RANDOM_BITS) return words;
    if (distribution == RANDOM_UNIFORM) return uniform(words);
    Tensor fraction = with(e, OP_MUL, with(e, OP_ADD, converted(e, words, DT_F32, true), 0.5), 0x1p-32);
    if (distribution == RANDOM_EXPONENTIAL)
        return unary(e, OP_NEG, unary(e, OP_LOG1P, unary(e, OP_NEG, with(e, OP_MINIMUM, fraction, 1 - 0x1p-24))));
    Tensor radius = unary(e, OP_SQRT, with(e, OP_MUL, unary(e, OP_LOG, fraction), -2));
    Tensor angle = with(e, OP_MUL, uniform(words_of(e, node, args, 2, 1)), 2 * M_PI);
    return binary(e, OP_MUL, radius, unary(e, OP_COS, angle));
}
