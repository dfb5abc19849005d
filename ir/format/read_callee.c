/* A call's `kernel`. */
#include "ir/callee.h"
#include "ir/format/reader.h"

#include <ctype.h>
#include <math.h>

enum { MAX_IDENTIFIER_BYTES = 64 };

typedef struct {
    Reader *reader;
    Callee *callee;
    Text text;
} Declaration;

static const char *read_identifier(Reader *reader, const Doc *doc, const char *what) {
    if (!expect(reader, doc, DOC_STRING, what)) return NULL;
    const char *end = doc->text;
    while (isalnum((unsigned char)*end) || *end == '_') end++;
    if (*end || end == doc->text || end - doc->text > MAX_IDENTIFIER_BYTES || isdigit((unsigned char)*doc->text))
        return FAIL(doc, "%s is a C identifier of at most 64 bytes", what), NULL;
    return arena_strdup(reader->graph->arena, doc->text);
}

/* One that is not given is empty. */
static bool is_short_list(Reader *reader, const Doc *list, const char *what, int most) {
    return !list || (expect(reader, list, DOC_LIST, what) &&
                     (list->count <= most || FAIL(list, "%s is past the limit of %d entries", what, most)));
}

static int find_factor(const Callee *callee, const Doc *name) {
    for (int f = 0; f < callee->factor_count; f++)
        if (doc_is(name, callee->factors[f])) return f;
    return FIXED_SIZE;
}

static void print_factors(Declaration *d, const char *key, uint32_t which) {
    text_printf(&d->text, ", %s: [", key);
    for (int f = 0; f < d->callee->factor_count; f++)
        if (which >> f & 1) text_printf(&d->text, "\"%s\"%s", d->callee->factors[f], which >> f > 1 ? ", " : "");
    text_add(&d->text, "]");
}

static bool read_factors(Declaration *d, const Doc *factors, const Doc *sharded) {
    Reader *reader = d->reader;
    Callee *callee = d->callee;
    if (!is_short_list(reader, factors, "'factors'", MAX_CALL_FACTORS) ||
        !is_short_list(reader, sharded, "'sharded'", MAX_CALL_FACTORS))
        return false;
    for (int i = 0; factors && i < factors->count; i++) {
        const Doc *name = &factors->items[i];
        if (!(callee->factors[i] = read_identifier(reader, name, "a factor"))) return false;
        if (find_factor(callee, name) != FIXED_SIZE) return FAIL(name, "'%s' is listed twice", name->text);
        callee->factor_count++;
    }
    for (int i = 0; sharded && i < sharded->count; i++) {
        int factor = find_factor(callee, &sharded->items[i]);
        if (factor == FIXED_SIZE) return FAIL(&sharded->items[i], "this is not among the kernel's 'factors'");
        callee->sharded |= 1u << factor;
    }
    print_factors(d, "factors", (1u << callee->factor_count) - 1);
    print_factors(d, "sharded", callee->sharded);
    return true;
}

/* That a result lacks a sharded factor might be a slip, and adding up its copies would be a wrong number. */
static bool read_summed(Declaration *d, const Doc *doc, const CallTensor *tensor) {
    Reader *reader = d->reader;
    uint32_t lacks = d->callee->sharded & ~factors_in(tensor);
    bool summed = false;
    if (!read_bool(reader, doc_get(doc, "summed"), "'summed'", &summed)) return false;
    if (lacks && !summed)
        return FAIL(doc, "this result lacks the sharded factor '%s'; if it is a sum over that, add 'summed: true'",
                    d->callee->factors[__builtin_ctz(lacks)]);
    if (summed && !(NUMBERS >> tensor->dtype & 1)) return FAIL(doc, "a sum cannot be %s", dtype_name(tensor->dtype));
    if (lacks) text_add(&d->text, ", summed: true");
    return true;
}

static bool read_tensor(Declaration *d, const Doc *doc, int index, bool is_result) {
    const char *const keys[] = {"dtype", "shape", is_result ? "summed" : NULL, NULL};
    Reader *reader = d->reader;
    if (index == MAX_CALL_TENSORS) return FAIL(doc, "past the limit of 24 tensors in a call");
    CallTensor *tensor = &d->callee->tensors[index];
    if (!expect(reader, doc, DOC_MAP, "a kernel's tensor") || !check_keys(reader, doc, keys, "a kernel's tensor"))
        return false;
    const Doc *dtype = require(reader, doc, "dtype", "a tensor"), *shape = require(reader, doc, "shape", "a tensor");
    if (!dtype || !shape || !read_dtype(reader, dtype, &tensor->dtype) ||
        !is_short_list(reader, shape, "a shape", MAX_FILE_DIMS))
        return false;
    text_printf(&d->text, "{dtype: %s, shape: [", dtype_name(tensor->dtype));
    for (int dim = 0; dim < shape->count; tensor->shape.rank = ++dim) {
        const Doc *size = &shape->items[dim];
        int factor = tensor->factors[dim] = (int8_t)find_factor(d->callee, size);
        text_add(&d->text, dim ? ", " : "");
        if (factor == FIXED_SIZE) {
            if (!read_bounded(reader, size, "a size", 1, MAX_ELEMENTS, &tensor->shape.dims[dim])) return false;
            text_printf(&d->text, "%lld", (long long)tensor->shape.dims[dim]);
        } else {
            if ((factors_in(tensor) & d->callee->sharded) >> factor & 1)
                return FAIL(size, "'%s' stands twice in this shape, so it cannot be sharded", size->text);
            text_printf(&d->text, "\"%s\"", size->text);
        }
    }
    text_add(&d->text, "]");
    if (is_result && !read_summed(d, doc, tensor)) return false;
    text_add(&d->text, "}");
    return true;
}

static bool read_tensors(Declaration *d, const Doc *doc, const char *key, int first, int *count) {
    Reader *reader = d->reader;
    const Doc *list = require(reader, doc, key, "a kernel");
    if (!list || !expect(reader, list, DOC_LIST, "a list of tensors")) return false;
    if (!list->count) return FAIL(list, "'%s' cannot be empty", key);
    text_printf(&d->text, ", %s: [", key);
    for (; *count < list->count; ++*count) {
        text_add(&d->text, *count ? ", " : "");
        if (!read_tensor(d, &list->items[*count], first + *count, first > 0)) return false;
    }
    text_add(&d->text, "]");
    return true;
}

static bool read_numbers(Declaration *d, const Doc *list) {
    Reader *reader = d->reader;
    if (!is_short_list(reader, list, "'numbers'", MAX_CALL_NUMBERS)) return false;
    text_add(&d->text, ", numbers: [");
    for (int i = 0; list && i < list->count; d->callee->number_count = ++i) {
        double *number = &d->callee->numbers[i];
        if (!read_float(reader, &list->items[i], number)) return false;
        if (!isfinite(*number)) return FAIL(&list->items[i], "a kernel's numbers must be finite");
        text_printf(&d->text, i ? ", %#.17g" : "%#.17g", *number);
    }
    text_add(&d->text, "]");
    return true;
}

static bool check_sizes_are_known(Reader *reader, const Doc *doc, const Callee *callee) {
    uint32_t unknown = (1u << callee->factor_count) - 1;
    for (int i = 0; i < callee->operand_count; i++) unknown &= ~factors_in(&callee->tensors[i]);
    return !unknown ||
           FAIL(doc, "no operand has the factor '%s', so it has no size", callee->factors[__builtin_ctz(unknown)]);
}

bool read_callee(Reader *reader, const Doc *doc, Attrs *attrs) {
    static const char *const keys[] = {"symbol",  "factors",   "sharded", "operands",
                                       "results", "workspace", "numbers", NULL};
    if (!expect(reader, doc, DOC_MAP, "'kernel'") || !check_keys(reader, doc, keys, "a kernel")) return false;
    Callee *callee = arena_new(reader->graph->arena, Callee);
    Declaration d = {reader, callee, {.arena = reader->graph->arena}};
    const Doc *symbol = require(reader, doc, "symbol", "a kernel"), *workspace = doc_get(doc, "workspace");
    if (!symbol || !(callee->symbol = read_identifier(reader, symbol, "a symbol"))) return false;
    text_printf(&d.text, "{symbol: \"%s\"", callee->symbol);
    if (!read_factors(&d, doc_get(doc, "factors"), doc_get(doc, "sharded")) ||
        !read_tensors(&d, doc, "operands", 0, &callee->operand_count) ||
        !read_tensors(&d, doc, "results", callee->operand_count, &callee->result_count) ||
        !read_numbers(&d, doc_get(doc, "numbers")) || !check_sizes_are_known(reader, doc, callee))
        return false;
    if (workspace) {
        callee->has_workspace = true;
        text_add(&d.text, ", workspace: ");
        if (!read_tensor(&d, workspace, callee->operand_count + callee->result_count, false)) return false;
    }
    text_add(&d.text, "}");
    callee->text = text_string(&d.text);
    attrs->callee = callee;
    return true;
}

bool check_call_sizes(Reader *reader, const Node *call) {
    for (int i = 0; i < callee_writes(call->attrs->callee); i++) {
        Node result = {0};
        type_of_call(reader->graph, call, i, &result);
        if (!check_elements(reader, call->pos, &result.shape, MAX_FILE_DIMS)) return false;
    }
    return true;
}
