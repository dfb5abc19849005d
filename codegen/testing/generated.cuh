/* For a test that hopper_host.sh builds: the graph `step`, and the mark of the line that its kernels skip. */
#ifndef TCC_CODEGEN_TESTING_GENERATED_CUH
#define TCC_CODEGEN_TESTING_GENERATED_CUH

#include "runtime/testing.cuh"

static const char *skipped = "";
static bool is_skipped(const char *mark) { return !strcmp(mark, skipped); }

#include "kernels.cu"

struct generated : test_program {
    generated() : test_program(1, step_signature.ranks) {
        program = step_program, signature = step_signature;
        memcpy(tensors, signature.tensors, (signature.input_count + signature.output_count) * sizeof *tensors);
    }
    double expected(int, int, int, int64_t) const override { return NAN; } /* other tests have the values */
};

static generated graph;

template <class World> static void the_twin_objects_without_any_wait() {
    static const char *const marks[] = {
#include "marks.inc"
    };
    for (const char *mark : marks) {
        bool objects = false;
        skipped = mark;
        for (int seed = 0; seed < 4 && !objects; seed++) World(seed).play(), objects = tcc_twin_error();
        if (!CHECK(objects)) fprintf(stderr, "  nothing is wrong without \"%s\"\n", mark);
    }
}

#endif
