#include "lib/safetensors.h"

#include "lib/escape.h"

Text lay_out_safetensors(Arena *arena, SavedTensor *tensors, int count) {
    Text file = {.arena = arena};
    int64_t *offsets = arena_array(arena, int64_t, count), end = 0;
    text_add(&file, "12345678{");
    for (int bytes = 8, written = 0; bytes; bytes /= 2) /* widest first, so that every tensor is aligned */
        for (int i = 0; i < count; i++) {
            const SavedTensor *tensor = &tensors[i];
            if (tensor->element_bytes != bytes) continue;
            text_printf(&file, "%s%s:{\"dtype\":\"%s\",\"shape\":[", written++ ? "," : "",
                        escape_json(arena, tensor->name), tensor->dtype);
            int64_t size = bytes;
            for (int d = 0; d < tensor->rank; size *= tensor->shape[d++])
                text_printf(&file, "%s%lld", d ? "," : "", (long long)tensor->shape[d]);
            offsets[i] = end;
            end += size;
            text_printf(&file, "],\"data_offsets\":[%lld,%lld]}", (long long)offsets[i], (long long)end);
        }
    text_printf(&file, "}%*s", (int)(7 - file.length % 8), "");
    uint64_t header = file.length - sizeof header;
    memcpy(file.data, &header, sizeof header);
    text_reserve(&file, (size_t)end);
    for (int i = 0; i < count; i++) tensors[i].data = file.data + file.length + offsets[i];
    file.length += (size_t)end;
    return file;
}
