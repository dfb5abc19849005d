#include "lib/test.h"
#include "runtime/include/tcc_checkpoint.h"

#include <stdlib.h>
#include <unistd.h>

static char directory[] = "/tmp/tcc-checkpoint-XXXXXX";

static const char *path_of(const char *name) {
    static char path[100];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return path;
}

static void save(const char *name, const char *header, const void *data, size_t size) {
    FILE *file = fopen(path_of(name), "wb");
    uint64_t length = strlen(header);
    if (data) fwrite(&length, sizeof length, 1, file);
    fputs(header, file);
    if (data) fwrite(data, 1, size, file);
    CHECK(!fclose(file));
}

static const tcc_axis axes[] = {
    {"d", 2, TCC_BALANCE_NONE, 0}, {"h", 2, TCC_BALANCE_HEAD_TAIL, 0}, {"o", 2, TCC_BALANCE_INPUT, 0}};
static tcc_tensor tensors[2] = {
    {.name = "order", .dtype = TCC_I32, .dims = 1, .shape = {4}, .local_shape = {4}, .strides = {1}}};
static const tcc_signature signature = {
    .ranks = 8, .axis_count = 3, .axes = axes, .pipeline_axis = -1, .input_count = 2, .tensors = tensors};

static bool block_is(const tcc_checkpoint *checkpoint, int rank, const float expected[4]) {
    float block[4] = {-1, -1, -1, -1};
    bool same = tcc_checkpoint_read(checkpoint, &signature, 1, rank, block);
    for (int i = 0; i < 4; i++) same &= block[i] == expected[i];
    return same;
}

static void an_index_gives_each_rank_its_converted_block(void) {
    save("a.safetensors",
         "{\"__metadata__\": {\"k\": \"}\"}, \"w\\u00e9\": {\"dtype\": \"F64\", \"shape\": [3, 4], \"data_offsets\": "
         "[0, 96]}} ",
         (double[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, 96);
    save("b.safetensors", "{\"order\": {\"shape\": [4], \"dtype\": \"I64\", \"data_offsets\": [0, 32]}}",
         (int64_t[]){2, 0, 3, 1}, 32);
    save("stray.safetensors", "not part of the index", NULL, 0);
    save("m.safetensors.index.json",
         "{\"metadata\": {\"n\": [1]}, \"weight_map\": {\"w\": \"a.safetensors\", \"order\": \"b.safetensors\"}}", NULL,
         0);
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    CHECK(tcc_checkpoint_add(checkpoint, directory));
    tensors[1] = (tcc_tensor){.name = "w\xc3\xa9",
                              .dims = 2,
                              .shape = {3, 4},
                              .local_shape = {2, 2},
                              .strides = {1, 2},
                              .bytes = 16,
                              .sharding = {{1, {0}}, {1, {1}}}};
    CHECK(block_is(checkpoint, 0, (float[]){0, 4, 3, 7}));
    CHECK(block_is(checkpoint, 6, (float[]){9, -1, 10, -1}));
    tensors[1].sharding[1].axes[0] = 2;
    CHECK(block_is(checkpoint, 1, (float[]){3, 7, 1, 5}));
    tensors[1].partial = (tcc_axes){1, {1}};
    CHECK(block_is(checkpoint, 2, (float[]){0, 0, 0, 0}));

    save("c.safetensors", "{\"order\": {\"shape\": [4], \"dtype\": \"U8\", \"data_offsets\": [0, 4]}}", "\1\1\2\3", 4);
    CHECK(tcc_checkpoint_add(checkpoint, path_of("c.safetensors")) && !block_is(checkpoint, 0, (float[4]){0}));
    CHECK_CONTAINS(tcc_checkpoint_error(), "'order' is not a permutation");
    tensors[1].shape[0] = 5;
    CHECK(!tcc_checkpoint_has(checkpoint, &signature, 1));
    CHECK_CONTAINS(tcc_checkpoint_error(), "has shape [3, 4], but the graph needs [5, 4]");
    tensors[1].dtype = TCC_I32;
    CHECK(!tcc_checkpoint_has(checkpoint, &signature, 1));
    CHECK_CONTAINS(tcc_checkpoint_error(), "is F64, but the graph needs I32");
    tensors[1].name = "absent";
    CHECK(!tcc_checkpoint_has(checkpoint, &signature, 1));
    CHECK_CONTAINS(tcc_checkpoint_error(), "no file holds the input 'absent'");
    tcc_checkpoint_destroy(checkpoint);
}

static void damaged_files_are_named(void) {
    static const char *const rows[][3] = {
        {"c.safetensors", "{\"x\": {\"dtype\": \"F32\", \"shape\": [2], \"data_offsets\": [0, 8]}}", "cut short"},
        {"c.safetensors", "{\"x\": {\"dtype\": \"F32\", \"shape\": [2], \"data_offsets\": [0, 4]}}", "do not match"},
        {"c.safetensors", "{\"x\": {\"dtype\": \"F32\", \"shape\": [-1], \"data_offsets\": [0, 4]}}", "malformed"},
        {"c.safetensors", "{\"x\\", "not the JSON"},
        {"m.safetensors.index.json", "{\"weight_map\": {\"x\": \"../x\"}}", "outside the index's directory"},
        {"m.safetensors.index.json", "{\"weight_map\": {\"x\": \"gone\"}}", "gone: No such file"},
        {"m.safetensors.index.json", "{}", "weight_map"},
        {"stray.safetensors", "not part of the index", "not a safetensors file"},
    };
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        save(rows[i][0], rows[i][1], *rows[i][0] == 'c' ? "1234" : NULL, 4);
        tcc_checkpoint *checkpoint = tcc_checkpoint_create();
        CHECK(!tcc_checkpoint_add(checkpoint, path_of(rows[i][0])));
        CHECK_CONTAINS(tcc_checkpoint_error(), rows[i][2]);
        tcc_checkpoint_destroy(checkpoint);
    }
}

int main(void) {
    static const char *const files[] = {"a.safetensors", "b.safetensors", "c.safetensors", "stray.safetensors",
                                        "m.safetensors.index.json"};
    if (!mkdtemp(directory)) return 1;
    RUN(an_index_gives_each_rank_its_converted_block);
    RUN(damaged_files_are_named);
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) unlink(path_of(files[i]));
    rmdir(directory);
    return test_summary();
}
