/* The integer products on VNNI, at either width. */
#include "wide_sums.h"

INLINE ints add_pair_products(ints a, ints b, ints sum) {
    VPDPWSSD(VNNI_ENCODING, sum, a, b);
    return sum;
}

INLINE ints add_quad_products(ints weights, ints inputs, ints sum) {
    VPDPBUSD(VNNI_ENCODING, sum, weights, inputs);
    return sum;
}
