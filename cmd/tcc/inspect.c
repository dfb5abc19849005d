#include "cmd/tcc/command.h"
#include "lib/escape.h"
#include "runtime/include/tcc_checkpoint.h"

_Static_assert(TCC_MAX_STORED_DIMS <= MAX_DIMS, "a stored shape fits a Shape");

static void list_tensors(Text *out, const tcc_checkpoint *checkpoint) {
    const tcc_stored *stored;
    size_t count = 0, bytes = 0;
    int width = 0;
    for (size_t i = 0; (stored = tcc_checkpoint_at(checkpoint, i)); i++)
        width = (int)max64(width, (int64_t)strnlen(stored->name, 80));
    for (; (stored = tcc_checkpoint_at(checkpoint, count)); count++) {
        Shape shape = {.rank = stored->dims};
        memcpy(shape.dims, stored->shape, sizeof stored->shape);
        const char *dtype = escape_terminal(out->arena, stored->dtype);
        for (Dtype known = 0; known < DT_COUNT; known++)
            if (!strcmp(stored->dtype, tcc_safetensors_dtype((tcc_dtype)known))) dtype = dtype_name(known);
        text_printf(out, "%-*s  %-6s  %s\n", width, escape_terminal(out->arena, stored->name), dtype,
                    shape_text(out->arena, &shape));
        bytes += stored->bytes;
    }
    text_printf(out, "%zu tensor%s, %zu bytes\n", count, count == 1 ? "" : "s", bytes);
}

bool command_inspect(Command *command) {
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    if (!checkpoint) return complain(command, "out of memory");
    bool read = tcc_checkpoint_add(checkpoint, command->file) || complain(command, "%s", tcc_checkpoint_error());
    if (read) list_tensors(add_output(command, NULL), checkpoint);
    tcc_checkpoint_destroy(checkpoint);
    return read;
}
