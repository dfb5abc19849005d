#include "ir/type.h"
#include "lib/test.h"

#include <math.h>

static void every_narrow_float_survives_a_round_trip(void) {
    for (Dtype dtype = DT_BF16; dtype <= DT_F8E5M2; dtype++)
        for (uint32_t bits = 0; bits < 1u << 8 * dtype_bytes(dtype); bits++) {
            Scalar value = scalar_load(dtype, &bits);
            uint32_t back = 0;
            scalar_store(dtype, value, &back);
            if (isnan(value.f))
                CHECK(isnan(scalar_load(dtype, &back).f));
            else if (!isinf(value.f) || dtype != DT_F8E5M2)
                CHECK_EQ(back, bits);
        }
}

static void f32_rounds_as_the_processor_does(void) {
    for (int exponent = -160; exponent < 140; exponent++)
        for (int step = 0; step < 64; step++) {
            double value = ldexp(-2 + step * 0x1p-26, exponent);
            CHECK(dtype_round(DT_F32, value) == (float)value);
        }
}

static void ties_go_to_even_and_fp8_saturates(void) {
    CHECK(dtype_round(DT_BF16, 257) == 256 && dtype_round(DT_BF16, 259) == 260);
    CHECK(dtype_round(DT_F16, 65519) == 65504 && isinf(dtype_round(DT_F16, 65520)));
    CHECK(dtype_round(DT_F16, 0x1p-25) == 0 && dtype_round(DT_F16, 0x1.1p-25) == 0x1p-24);
    CHECK(dtype_round(DT_F8E4M3, INFINITY) == 448 && dtype_round(DT_F8E5M2, -1e9) == -57344);
}

int main(void) {
    RUN(every_narrow_float_survives_a_round_trip);
    RUN(f32_rounds_as_the_processor_does);
    RUN(ties_go_to_even_and_fp8_saturates);
    return test_summary();
}
