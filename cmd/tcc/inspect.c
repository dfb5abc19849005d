#include "cmd/tcc/command.h"
#include "lib/escape.h"
#include "lib/suggest.h"
#include "runtime/checkpoint/checkpoint.h"

#include <fnmatch.h>
#include <math.h>

_Static_assert(TCC_MAX_STORED_DIMS <= MAX_DIMS, "a stored shape fits a Shape");

static Dtype known_dtype(const tcc_stored *stored) {
    Dtype known = 0;
    while (known < DT_COUNT && strcmp(stored->dtype, tcc_safetensors_dtype((tcc_dtype)known)) != 0) known++;
    return known;
}

static void list_tensors(Text *out, const tcc_checkpoint *checkpoint) {
    const tcc_stored *stored;
    size_t count = 0, bytes = 0;
    int width = 0;
    for (size_t i = 0; (stored = tcc_checkpoint_at(checkpoint, i)); i++)
        width = (int)max64(width, (int64_t)strnlen(stored->name, 80));
    for (; (stored = tcc_checkpoint_at(checkpoint, count)); count++) {
        Shape shape = {.rank = stored->dims};
        memcpy(shape.dims, stored->shape, sizeof stored->shape);
        Dtype known = known_dtype(stored);
        const char *dtype = known < DT_COUNT ? dtype_name(known) : escape_terminal(out->arena, stored->dtype);
        text_printf(out, "%-*s  %-6s  %s\n", width, escape_terminal(out->arena, stored->name), dtype,
                    shape_text(out->arena, &shape));
        bytes += stored->bytes;
    }
    text_printf(out, "%zu tensor%s, %zu bytes\n", count, count == 1 ? "" : "s", bytes);
}

/* Safetensors' dtypes that are no graph's are read here too. NaN for one that is not known. */
static double element_at(const tcc_stored *stored, Dtype dtype, int64_t bytes, int64_t i) {
    const char *at = (const char *)stored->data + i * bytes;
    if (dtype < DT_COUNT) return dtype_is_float(dtype) ? scalar_load(dtype, at).f : (double)scalar_load(dtype, at).i;
    uint64_t bits = 0;
    double real;
    memcpy(&bits, at, (size_t)bytes), memcpy(&real, &bits, sizeof real);
    return *stored->dtype == 'F' ? real : *stored->dtype == 'I' ? (int16_t)bits : (double)bits;
}

static bool add_statistics(Command *command, Text *out, const tcc_stored *stored) {
    Dtype dtype = known_dtype(stored);
    if (dtype == DT_COUNT && !strstr(" F64 I16 U16 U32 U64 ", arena_printf(out->arena, " %s ", stored->dtype)))
        return complain(command, "'%s' has the dtype %s, which tcc cannot read", stored->name, stored->dtype);
    int64_t bytes = tcc_stored_dtype_bytes(stored->dtype), finite = 0, nans = 0, infinities = 0, zeros = 0;
    double least = INFINITY, most = -INFINITY, mean = 0, squares = 0;
    for (int64_t i = 0; i < (int64_t)stored->bytes / bytes; i++) {
        double x = element_at(stored, dtype, bytes, i), step = x - mean;
        nans += isnan(x) != 0, infinities += isinf(x) != 0, zeros += x == 0;
        if (!isfinite(x)) continue;
        least = fmin(least, x), most = fmax(most, x), mean += step / (double)++finite, squares += step * (x - mean);
    }
    text_printf(out, "%s: ", escape_terminal(out->arena, stored->name));
    if (finite)
        text_printf(out, "min %g, max %g, mean %g, std %g, ", least, most, mean, sqrt(squares / (double)finite));
    text_printf(out, "%lld zero, %lld NaN and %lld infinite of %lld\n", (long long)zeros, (long long)nans,
                (long long)infinities, (long long)stored->bytes / bytes);
    return true;
}

static bool list_statistics(Command *command, Text *out, const tcc_checkpoint *checkpoint) {
    FOR_EACH (pattern, command->statistics) {
        Suggestion near = {.arena = command->arena, .word = *pattern};
        const tcc_stored *stored, *exact = tcc_checkpoint_find(checkpoint, *pattern);
        size_t before = out->length;
        for (size_t i = 0; (stored = tcc_checkpoint_at(checkpoint, i)); i++) {
            suggest(&near, stored->name);
            if ((exact ? stored == exact : !fnmatch(*pattern, stored->name, 0)) &&
                !add_statistics(command, out, stored))
                return false;
        }
        if (out->length == before)
            return complain(command, "no tensor is called '%s'%s", *pattern, suggestion_text(&near));
    }
    return true;
}

bool command_inspect(Command *command) {
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    if (!checkpoint) return complain(command, "out of memory");
    bool read = tcc_checkpoint_add(checkpoint, command->file) || complain(command, "%s", tcc_checkpoint_error());
    if (read && !command->statistics.count) list_tensors(add_output(command, NULL), checkpoint);
    if (read && command->statistics.count) read = list_statistics(command, add_output(command, NULL), checkpoint);
    tcc_checkpoint_destroy(checkpoint);
    return read;
}
