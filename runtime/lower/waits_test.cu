/* Random steps over random parts of one workspace. The twin's race check is the judge of the waits that are derived.
 * With TCC_SOAK, over more programs. */
#include "runtime/testing.cuh"

extern "C" {
#include "runtime/plan.h"
}

static __global__ void never_run(const char *, char *) {}

struct random_steps : test_program {
    enum { STEPS = 20, UNIT = 16, HALF = 12 };
    uint64_t state;

    int64_t below(int64_t bound) {
        return (int64_t)((state = state * 6364136223846793005u + 1442695040888963407u) >> 33) % bound;
    }

    explicit random_steps(int seed) : test_program(1, 2), state((uint64_t)seed) {
        stage.workspace_bytes = (2 * HALF + 8) * UNIT;
        for (int i = 0; i < STEPS; i++) {
            int64_t units = 1 + below(4), first = below(HALF), second = first + units + below(HALF);
            int ends[2] = {buffer("low", TCC_WORKSPACE, first * UNIT, units * UNIT),
                           buffer("high", TCC_WORKSPACE, second * UNIT, units * UNIT)};
            int from = (int)below(2);
            if (below(2)) {
                collective("collective", 0, TCC_ALL_REDUCE, TCC_F32, units * UNIT / 4, ends[from], ends[1 - from]);
            } else {
                row<tcc_kernel>("kernel", TCC_STEP_KERNEL, ends[from],
                                ends[1 - from]) = {TCC_KERNEL(never_run), 1, 32, 0, 1, 1, 0};
            }
        }
    }

    double expected(int, int, int, int64_t) const override { return NAN; }
};

/* Rank 0 loses its nth wait. The caller's stream uses the whole workspace between runs, as it might an argument. */
struct pruned_world : test_world {
    int left, events = 0;
    bool pruned = false;

    pruned_world(const test_program &program, int n) : test_world(program), left(n) {
        config.mode = TCC_TWIN_DRY, runs = 2;
    }

    tcc_status run(test_rank &me, int number) override {
        for (int i = 0; me.rank == 0 && number == 0 && i < me.plan->actions.count; i++)
            for (int &wait : me.plan->actions.items[i].waits)
                if (wait >= 0 && !left--) wait = -1, pruned = true;
        events = me.plan->event_count;
        cudaMemsetAsync(me.plan->allocations[BASE_WORKSPACE], 0, (size_t)test.stage.workspace_bytes, me.stream);
        return test_world::run(me, number);
    }
};

static void the_waits_are_enough_and_each_is_needed() {
    int waits = 0, events = 0;
    for (int seed = 0; seed < 5 * seed_count(6); seed++) {
        random_steps program(seed);
        for (int n = 0;; n++, waits++) {
            pruned_world world(program, n);
            bool passed = world.play();
            CHECK(world.pruned ? strstr(tcc_platform_detail(), "race between streams") != nullptr : passed);
            if (world.pruned) continue;
            events += world.events;
            break;
        }
    }
    CHECK(events > 0 && 2 * events < waits);
}

int main() {
    RUN(the_waits_are_enough_and_each_is_needed);
    return test_summary();
}
