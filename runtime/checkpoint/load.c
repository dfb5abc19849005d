/* From a stored tensor to a rank's buffer, converting the dtype on the way. */
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/include/tcc_small_float.h"

#include <stdio.h>
#include <stdlib.h>

/* The first rows are in the order of tcc_dtype. `kind` is f for floats, and i or u for integers. */
static const struct {
    const char *name;
    int bytes;
    char kind;
} dtypes[] = {{"F32", 4, 'f'},     {"BF16", 2, 'f'}, {"F16", 2, 'f'}, {"F8_E4M3", 1, 'f'},
              {"F8_E5M2", 1, 'f'}, {"I32", 4, 'i'},  {"I64", 8, 'i'}, {"BOOL", 1, 'u'},
              {"I8", 1, 'i'},      {"U8", 1, 'u'},   {"F64", 8, 'f'}, {"I16", 2, 'i'},
              {"U16", 2, 'u'},     {"U32", 4, 'u'},  {"U64", 8, 'u'}, {"", 0, 0}};

static int find_dtype(const char *name) {
    int row = 0;
    while (dtypes[row].bytes && strcmp(dtypes[row].name, name) != 0) row++;
    return row;
}

const char *tcc_safetensors_dtype(tcc_dtype dtype) { return dtypes[dtype].name; }
int tcc_dtype_bytes(tcc_dtype dtype) { return dtypes[dtype].bytes; }
int tcc_stored_dtype_bytes(const char *dtype) { return dtypes[find_dtype(dtype)].bytes; }

typedef struct {
    const tcc_stored *stored;
    int from;
    tcc_dtype to;
    char *block;
    bool compares;  /* with what the block holds, instead of writing it */
    double largest; /* of the finite floats that were converted, in magnitude */
    /* If the tensor is stored in pieces, of which `stored` is the latest. */
    const tcc_checkpoint *checkpoint;
    const tcc_tensor *tensor;
    int64_t piece_elements;
} Cut;

static bool convert_float(Cut *cut, uint64_t *bits) {
    double value;
    memcpy(&value, bits, sizeof value);
    if (dtypes[cut->from].bytes < 8) value = tcc_decode_float((tcc_dtype)cut->from, (uint32_t)*bits);
    *bits = tcc_encode_float(cut->to, value);
    if (fabs(value) <= cut->largest || isnan(value)) return true;
    if (isfinite(value)) cut->largest = fabs(value);
    const tcc_float_format *format = tcc_format_of(cut->to);
    double got = tcc_decode_float(cut->to, (uint32_t)*bits), most = tcc_decode_float(cut->to, format->largest);
    double half_step = (most - tcc_decode_float(cut->to, format->largest - 1)) / 2; /* fp8 saturates past that */
    if (got == value || (isfinite(got) && fabs(value) <= most + half_step)) return true;
    return tcc_checkpoint_fail("%s: '%s' holds %g, which does not fit %s", cut->stored->file, cut->stored->name, value,
                               dtypes[cut->to].name);
}

static bool convert_integer(const Cut *cut, uint64_t *bits) {
    int unused = 64 - 8 * dtypes[cut->from].bytes;
    if (dtypes[cut->from].kind == 'i') *bits = (uint64_t)((int64_t)(*bits << unused) >> unused);
    bool negative = dtypes[cut->from].kind == 'i' && *bits >> 63;
    bool takes_sign = dtypes[cut->to].kind == 'i';
    uint64_t most = cut->to == TCC_BOOL ? 1 : UINT64_MAX >> (64 - 8 * dtypes[cut->to].bytes + takes_sign);
    if (negative ? takes_sign && ~*bits <= most : *bits <= most) return true;
    return tcc_checkpoint_fail("%s: '%s' holds %s%llu, which does not fit %s", cut->stored->file, cut->stored->name,
                               negative ? "-" : "", (unsigned long long)(negative ? -*bits : *bits),
                               dtypes[cut->to].name);
}

static bool copy_run(void *context, int64_t whole, int64_t block, int64_t stride, int64_t count) {
    Cut *cut = context;
    int64_t from_bytes = dtypes[cut->from].bytes, to_bytes = dtypes[cut->to].bytes;
    const char *from = (const char *)cut->stored->data + whole * from_bytes;
    bool same = cut->from == (int)cut->to && cut->to != TCC_BOOL;
    if (same && stride == 1 && !cut->compares)
        return memcpy(cut->block + block * to_bytes, from, (size_t)(count * to_bytes));
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        memcpy(&bits, from + i * from_bytes, (size_t)from_bytes);
        if (!same && !(dtypes[cut->to].kind == 'f' ? convert_float(cut, &bits) : convert_integer(cut, &bits)))
            return false;
        char *place = cut->block + (block + i * stride) * to_bytes;
        if (!cut->compares)
            memcpy(place, &bits, (size_t)to_bytes);
        else if (memcmp(place, &bits, (size_t)to_bytes) != 0)
            return tcc_checkpoint_fail("%s: the strides of '%s' put its element %lld in the same place as another, "
                                       "but the two differ",
                                       cut->stored->file, cut->stored->name, (long long)whole + i);
    }
    return true;
}

static bool copy_from_pieces(void *context, int64_t whole, int64_t block, int64_t stride, int64_t count) {
    Cut *cut = context;
    while (count) {
        int64_t first = whole % cut->piece_elements, left = cut->piece_elements - first;
        int64_t taken = count < left ? count : left;
        cut->stored = tcc_find_piece(cut->checkpoint, cut->tensor, whole / cut->piece_elements);
        cut->from = find_dtype(cut->stored->dtype);
        if (!copy_run(cut, first, block, stride, taken)) return false;
        whole += taken, block += taken * stride, count -= taken;
    }
    return true;
}

/* False if each stride steps over all that the smaller ones reach. */
static bool may_overlap(const tcc_tensor *t) {
    for (int d = 0; d < t->dims; d++) {
        int64_t reach = 0;
        for (int other = 0; other < t->dims; other++)
            if (other != d && t->strides[other] <= t->strides[d])
                reach += (t->local_shape[other] - 1) * t->strides[other];
        if (t->local_shape[d] > 1 && t->strides[d] <= reach) return true;
    }
    return false;
}

static void print_shape(char *text, size_t size, const int64_t *shape, int dims) {
    *text = '\0';
    for (int d = 0; d < dims; d++)
        snprintf(text + strlen(text), size - strlen(text), "%s%lld", d ? ", " : "", (long long)shape[d]);
}

static bool fits(const tcc_stored *stored, const tcc_tensor *tensor) {
    int from = find_dtype(stored->dtype);
    char kind = dtypes[from].kind, has[400], needs[400];
    if (!kind || (kind == 'f') != (dtypes[tensor->dtype].kind == 'f'))
        return tcc_checkpoint_fail("%s: '%s' is %s, but the graph needs %s", stored->file, stored->name, stored->dtype,
                                   dtypes[tensor->dtype].name);
    if (kind == 'f' && dtypes[from].bytes == 1 && from != (int)tensor->dtype)
        return tcc_checkpoint_fail("%s: '%s' is %s, and would lose its scale as %s; declare it as fp8, and "
                                   "cast and scale it in the graph",
                                   stored->file, stored->name, stored->dtype, dtypes[tensor->dtype].name);
    if (stored->dims == tensor->dims && !memcmp(stored->shape, tensor->shape, (size_t)tensor->dims * sizeof(int64_t)))
        return true;
    print_shape(has, sizeof has, stored->shape, stored->dims);
    print_shape(needs, sizeof needs, tensor->shape, tensor->dims);
    return tcc_checkpoint_fail("%s: '%s' has shape [%s], but the graph needs [%s]", stored->file, stored->name, has,
                               needs);
}

static bool fill_block(Cut cut, const tcc_signature *signature, int tensor, int rank, const int32_t *const *orders) {
    tcc_run_visitor *copy = cut.piece_elements ? copy_from_pieces : copy_run;
    if (!tcc_visit_block(signature, tensor, rank, orders, copy, &cut)) return false;
    if (cut.largest && !tcc_encode_float(cut.to, cut.largest))
        return tcc_checkpoint_fail("%s: '%s' holds at most %g, which is all zeros in %s", cut.stored->file,
                                   cut.stored->name, cut.largest, dtypes[cut.to].name);
    cut.compares = may_overlap(&signature->tensors[tensor]);
    return !cut.compares || tcc_visit_block(signature, tensor, rank, orders, copy, &cut);
}

bool tcc_cut_block(const tcc_stored *stored, const tcc_signature *signature, int tensor, int rank,
                   const int32_t *const *orders, void *block) {
    Cut cut = {stored, find_dtype(stored->dtype), signature->tensors[tensor].dtype, .block = block};
    return fits(stored, &signature->tensors[tensor]) && fill_block(cut, signature, tensor, rank, orders);
}

static bool pieces_fit(const tcc_checkpoint *checkpoint, const tcc_tensor *tensor, int64_t count) {
    int64_t side_by_side = count / tensor->shape[0];
    if (tensor->shape[1] % side_by_side)
        return tcc_checkpoint_fail("the input '%s' names %lld equal parts of a dim of %lld", tensor->name,
                                   (long long)side_by_side, (long long)tensor->shape[1]);
    tcc_tensor part = {.dtype = tensor->dtype, .dims = tensor->dims - 1};
    memcpy(part.shape, tensor->shape + 1, (size_t)part.dims * sizeof *part.shape);
    part.shape[0] /= side_by_side;
    for (int64_t i = 0; i < count; i++) {
        const tcc_stored *piece = tcc_find_piece(checkpoint, tensor, i);
        if (!piece || !fits(piece, &part)) return false;
    }
    const tcc_stored *extra = tcc_find_piece(checkpoint, tensor, count);
    return !extra || tcc_checkpoint_fail("%s: it has '%s', but the graph's '%s' ends before that", extra->file,
                                         extra->name, tensor->name);
}

const tcc_stored *tcc_checkpoint_source(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input) {
    const tcc_tensor *tensor = &signature->tensors[input];
    return tcc_piece_count(checkpoint, tensor) ? tcc_find_piece(checkpoint, tensor, 0)
                                               : tcc_checkpoint_find(checkpoint, tensor->name);
}

bool tcc_checkpoint_has(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input) {
    const tcc_tensor *tensor = &signature->tensors[input];
    int64_t pieces = tcc_piece_count(checkpoint, tensor);
    if (pieces) return pieces_fit(checkpoint, tensor, pieces);
    const tcc_stored *stored = tcc_checkpoint_find(checkpoint, tensor->name);
    return stored ? fits(stored, tensor) : tcc_checkpoint_fail("no file holds the input '%s'", tensor->name);
}

static bool read_order(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input, int32_t **order) {
    if (!tcc_checkpoint_has(checkpoint, signature, input)) return false;
    const tcc_stored *stored = tcc_checkpoint_find(checkpoint, signature->tensors[input].name);
    int64_t count = stored->shape[0];
    if (!(*order = calloc((size_t)count, sizeof **order + 1))) return tcc_checkpoint_fail("out of memory");
    char *seen = (char *)(*order + count);
    Cut cut = {stored, find_dtype(stored->dtype), TCC_I32, .block = (char *)*order};
    if (!copy_run(&cut, 0, 0, 1, count)) return false;
    for (int64_t i = 0; i < count; i++)
        if ((*order)[i] < 0 || (*order)[i] >= count || seen[(*order)[i]]++)
            return tcc_checkpoint_fail("%s: the order '%s' is not a permutation: see its element %lld", stored->file,
                                       stored->name, (long long)i);
    return true;
}

bool tcc_checkpoint_orders(const tcc_checkpoint *checkpoint, const tcc_signature *signature,
                           int32_t *orders[TCC_MAX_AXES]) {
    memset((void *)orders, 0, TCC_MAX_AXES * sizeof *orders);
    for (int a = 0; a < signature->axis_count; a++)
        if (signature->axes[a].balance == TCC_BALANCE_INPUT &&
            !read_order(checkpoint, signature, signature->axes[a].balance_input, &orders[a]))
            return false;
    return true;
}

/* For floats -0, the one addend that changes no value. */
static bool fill_with_zeros(const tcc_tensor *tensor, unsigned char *block) {
    int bytes = dtypes[tensor->dtype].bytes;
    memset(block, 0, (size_t)tensor->bytes);
    for (int64_t top = bytes - 1; dtypes[tensor->dtype].kind == 'f' && top < tensor->bytes; top += bytes)
        block[top] = 0x80;
    return true;
}

bool tcc_checkpoint_read(const tcc_checkpoint *checkpoint, const tcc_signature *signature, int input, int rank,
                         void *block) {
    const tcc_tensor *tensor = &signature->tensors[input];
    if (!tcc_checkpoint_has(checkpoint, signature, input)) return false;
    if (tcc_axes_position(signature, &tensor->partial, rank)) return fill_with_zeros(tensor, block);
    int32_t *orders[TCC_MAX_AXES] = {0};
    bool balanced = false;
    for (int d = 0; d < tensor->dims; d++)
        balanced |=
            tensor->sharding[d].count == 1 && signature->axes[tensor->sharding[d].axes[0]].balance == TCC_BALANCE_INPUT;
    const tcc_stored *stored = tcc_checkpoint_source(checkpoint, signature, input);
    Cut cut = {stored, find_dtype(stored->dtype), tensor->dtype, block, .checkpoint = checkpoint, .tensor = tensor};
    if (tcc_piece_count(checkpoint, tensor)) cut.piece_elements = (int64_t)stored->bytes / dtypes[cut.from].bytes;
    bool done = (!balanced || tcc_checkpoint_orders(checkpoint, signature, orders)) &&
                fill_block(cut, signature, input, rank, (const int32_t *const *)orders);
    for (int a = 0; a < TCC_MAX_AXES; a++) free(orders[a]);
    return done;
}
