/* For a set that adds all four products of a quad into 32 bits. */

INLINE int32_t first_sum(int32_t front, int32_t back) { return front + back; }
INLINE ints whole_sum(ints sum) { return sum; }
