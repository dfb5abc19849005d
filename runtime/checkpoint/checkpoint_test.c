#include "lib/test.h"
#include "runtime/include/tcc_checkpoint.h"

#include <math.h>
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

static void remove_files(void) {
    static const char *const files[] = {
        "a.safetensors",           "b.safetensors", "c.safetensors", "stray.safetensors", "m.safetensors.index.json",
        "n.safetensors.index.json"};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) unlink(path_of(files[i]));
}

#define BYTES(name, count, begin, end)                                                                                 \
    "\"" name "\": {\"dtype\": \"U8\", \"shape\": [" #count "], \"data_offsets\": [" #begin ", " #end "]}"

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
    save(
        "m.safetensors.index.json",
        "{\"metadata\": {\"n\": [1]}, \"weight_map\": {\"w\\u00e9\": \"a.safetensors\", \"order\": \"b.safetensors\"}}",
        NULL, 0);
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

#define PIECES_0 BYTES("e.0.up", 2, 0, 2) ", " BYTES("e.0.gate", 2, 2, 4)
#define PIECES_1 BYTES("e.1.up", 2, 4, 6) ", " BYTES("e.1.gate", 2, 6, 8)

static void an_input_is_put_together_from_its_pieces(void) {
    static const struct {
        const char *name;
        int64_t rows, columns;
        const char *refusal;
        int32_t block[4];
    } rows[] = {
        {"e.*.{gate,up}", 2, 4, NULL, {7, 8, 5, 6}},
        {"e.*.{up,gate}", 2, 4, NULL, {5, 6, 7, 8}},
        {"e.*.{ga,ga}te", 2, 4, NULL, {7, 8, 7, 8}},
        {"e.*.up", 2, 2, NULL, {5, 6}},
        {"e.*.up", 3, 2, .refusal = "or its piece 'e.2.up'"},
        {"e.*.up", 1, 2, .refusal = "it has 'e.1.up', but"},
        {"e.*.up", 2, 4, .refusal = "'e.0.up' has shape [2], but the graph needs [4]"},
        {"e.*.{gate,up}", 2, 3, .refusal = "2 equal parts of a dim of 3"},
        {"e.*.{gate,up", 2, 4, .refusal = "or its piece 'e.0.{gate,up'"},
        {"e.*.{gate,}", 2, 4, .refusal = "or its piece 'e.0.'"},
    };
    save("c.safetensors", "{" PIECES_0 ", " PIECES_1 "}", "\1\2\3\4\5\6\7\10", 8);
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    CHECK(tcc_checkpoint_add(checkpoint, path_of("c.safetensors")));
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        tensors[1] = (tcc_tensor){rows[i].name,
                                  TCC_I32,
                                  .dims = 2,
                                  .shape = {rows[i].rows, rows[i].columns},
                                  .local_shape = {1, rows[i].columns},
                                  .strides = {4, 1},
                                  .sharding = {{1, {0}}}};
        int32_t block[4] = {0};
        CHECK_EQ(tcc_checkpoint_read(checkpoint, &signature, 1, 4, block), !rows[i].refusal);
        if (rows[i].refusal) CHECK_CONTAINS(tcc_checkpoint_error(), rows[i].refusal);
        CHECK(!memcmp(block, rows[i].block, sizeof block));
    }
    save("b.safetensors", "{" BYTES("e.*.{gate,}", 1, 0, 1) "}", "\1", 1);
    CHECK(tcc_checkpoint_add(checkpoint, path_of("b.safetensors")) && !tcc_checkpoint_has(checkpoint, &signature, 1));
    CHECK_CONTAINS(tcc_checkpoint_error(), "'e.*.{gate,}' has shape [1]");
    tcc_checkpoint_destroy(checkpoint);
}

static void damaged_files_are_named(void) {
    static const char *const rows[][3] = {
        {"c.safetensors", "{\"x\": {\"dtype\": \"F32\", \"shape\": [2], \"data_offsets\": [0, 8]}}", "cut short"},
        {"c.safetensors", "{\"x\": {\"dtype\": \"F32\", \"shape\": [2], \"data_offsets\": [0, 4]}}", "do not match"},
        {"c.safetensors", "{\"x\": {\"dtype\": \"F32\", \"shape\": [-1], \"data_offsets\": [0, 4]}}", "malformed"},
        {"c.safetensors", "{\"x\\", "not the JSON"},
        {"c.safetensors", "{" BYTES("x", 4, 0, 4) "} x", "not the JSON"},
        {"c.safetensors", "{" BYTES("x", 3, 0, 3) ", " BYTES("y", 2, 2, 4) "}", "of 'y' overlap"},
        {"c.safetensors", "{" BYTES("x", 1, 0, 1) ", " BYTES("y", 2, 2, 4) "}", "before 'y' belong to no tensor"},
        {"c.safetensors", "{" BYTES("x", 3, 1, 4) "}", "before 'x' belong to no tensor"},
        {"c.safetensors", "{" BYTES("x", 1, 0, 1) "}", "last 3 bytes"},
        {"c.safetensors", "{" BYTES("x", 2, 0, 2) ", " BYTES("x", 2, 2, 4) "}", "two tensors are called 'x'"},
        {"c.safetensors", "{\"x\": {\"dtype\": \"I32\", \"dtype\": \"F32\", \"shape\": [], \"data_offsets\": [0, 4]}}",
         "malformed"},
        {"m.safetensors.index.json", "{\"weight_map\": {\"order\": \"a.safetensors\"}}", "which does not hold it"},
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
        CHECK(!tcc_checkpoint_at(checkpoint, 0));
        tcc_checkpoint_destroy(checkpoint);
    }
}

/* The first byte of x, after one add or two; or 0. */
static char x_from(const char *first, const char *second) {
    tcc_checkpoint *checkpoint = tcc_checkpoint_create();
    char x = 0;
    if (tcc_checkpoint_add(checkpoint, path_of(first)) && (!second || tcc_checkpoint_add(checkpoint, path_of(second))))
        x = *(const char *)tcc_checkpoint_find(checkpoint, "x")->data;
    tcc_checkpoint_destroy(checkpoint);
    return x;
}

static void a_name_in_two_files_needs_a_choice(void) {
    remove_files();
    save("a.safetensors", "{" BYTES("x", 1, 0, 1) ", " BYTES("p", 0, 0, 0) "}", "a", 1);
    save("b.safetensors", "{" BYTES("q", 0, 1, 1) ", " BYTES("x", 1, 0, 1) "}", "b", 1);
    CHECK_EQ(x_from(".", NULL), 0);
    CHECK_CONTAINS(tcc_checkpoint_error(), "b.safetensors both hold 'x'");
    CHECK_EQ(x_from("a.safetensors", "b.safetensors"), 'b');
    CHECK_EQ(x_from("b.safetensors", "a.safetensors"), 'a');
#define INDEX(more) "{\"weight_map\": {\"p\": \"a.safetensors\", \"q\": \"b.safetensors\"" more "}}"
    save("m.safetensors.index.json", INDEX(""), NULL, 0);
    CHECK_EQ(x_from(".", NULL), 0);
    save("m.safetensors.index.json", INDEX(", \"x\": \"a.safetensors\", \"x\": \"b.safetensors\""), NULL, 0);
    CHECK_EQ(x_from(".", NULL), 0);
    save("m.safetensors.index.json", "\xef\xbb\xbf" INDEX(", \"x\": \"a.safetensors\""), NULL, 0);
    CHECK_EQ(x_from("b.safetensors", "."), 'a');
    CHECK_EQ(x_from(".", "b.safetensors"), 'b');
    save("n.safetensors.index.json", INDEX(", \"x\": \"a.safetensors\""), NULL, 0);
    CHECK_EQ(x_from(".", NULL), 'a');
    save("n.safetensors.index.json", INDEX(", \"x\": \"b.safetensors\""), NULL, 0);
    CHECK_EQ(x_from("n.safetensors.index.json", NULL), 'b');
    CHECK_EQ(x_from(".", NULL), 0);
}

static void a_value_converts_or_is_refused(void) {
    const struct {
        const char *from;
        int bytes;
        const void *two_values;
        tcc_dtype to;
        uint32_t first_bits;
        const char *refusal;
    } rows[] = {
        {"F32", 8, (float[]){65519, 1e-10F}, TCC_F16, 0x7bff, NULL},
        {"F32", 8, (float[]){-INFINITY, NAN}, TCC_F16, 0xfc00, NULL},
        {"F32", 8, (float[]){460, 0}, TCC_F8E4M3, 0x7e, NULL},
        {"F32", 8, (float[]){INFINITY, 70000}, TCC_F16, 0, "holds 70000, which does not fit F16"},
        {"F32", 8, (float[]){1, -65520}, TCC_F16, 0, "holds -65520"},
        {"F32", 8, (float[]){1, 3.4e38F}, TCC_BF16, 0, "does not fit BF16"},
        {"F64", 16, (double[]){1, 1e39}, TCC_F32, 0, "does not fit F32"},
        {"F32", 8, (float[]){1, 500}, TCC_F8E4M3, 0, "does not fit F8_E4M3"},
        {"F32", 8, (float[]){1, INFINITY}, TCC_F8E5M2, 0, "does not fit F8_E5M2"},
        {"F32", 8, (float[]){0, -1e-10F}, TCC_F16, 0, "all zeros in F16"},
        {"F8_E4M3", 2, "\x38\x38", TCC_F8E4M3, 0x38, NULL},
        {"F8_E4M3", 2, "\x38\x38", TCC_BF16, 0, "would lose its scale"},
        {"F8_E5M2", 2, "\x38\x38", TCC_F8E4M3, 0, "would lose its scale"},
        {"U64", 16, (uint64_t[]){7, INT32_MAX}, TCC_I32, 7, NULL},
        {"I64", 16, (int64_t[]){INT32_MIN, 0}, TCC_I32, 0x80000000, NULL},
        {"U64", 16, (uint64_t[]){7, UINT64_MAX}, TCC_I64, 0, "holds 18446744073709551615"},
        {"I8", 2, "\1\xff", TCC_BOOL, 0, "holds -1"},
        {"I8", 2, "\1\xff", TCC_U8, 0, "holds -1"},
        {"U8", 2, "\1\x80", TCC_I8, 0, "holds 128"},
        {"I64", 16, (int64_t[]){-128, 127}, TCC_I8, 0x80, NULL},
        {"I64", 16, (int64_t[]){255, 0}, TCC_U8, 0xff, NULL},
        {"I64", 16, (int64_t[]){0, 256}, TCC_U8, 0, "holds 256"},
    };
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        char header[100];
        snprintf(header, sizeof header, "{\"x\": {\"dtype\": \"%s\", \"shape\": [2], \"data_offsets\": [0, %d]}}",
                 rows[i].from, rows[i].bytes);
        save("c.safetensors", header, rows[i].two_values, (size_t)rows[i].bytes);
        tensors[1] = (tcc_tensor){"x", rows[i].to, .dims = 1, .shape = {2}, .local_shape = {2}, .strides = {1}};
        tcc_checkpoint *checkpoint = tcc_checkpoint_create();
        uint64_t block[2], first = 0;
        CHECK(tcc_checkpoint_add(checkpoint, path_of("c.safetensors")));
        CHECK_EQ(tcc_checkpoint_read(checkpoint, &signature, 1, 0, block), !rows[i].refusal);
        if (rows[i].refusal) CHECK_CONTAINS(tcc_checkpoint_error(), rows[i].refusal);
        if (!rows[i].refusal) memcpy(&first, block, (size_t)tcc_dtype_bytes(rows[i].to));
        CHECK_EQ(first, rows[i].first_bits);
        tcc_checkpoint_destroy(checkpoint);
    }
}

int main(void) {
    if (!mkdtemp(directory)) return 1;
    RUN(an_index_gives_each_rank_its_converted_block);
    RUN(an_input_is_put_together_from_its_pieces);
    RUN(damaged_files_are_named);
    RUN(a_name_in_two_files_needs_a_choice);
    RUN(a_value_converts_or_is_refused);
    remove_files();
    rmdir(directory);
    return test_summary();
}
