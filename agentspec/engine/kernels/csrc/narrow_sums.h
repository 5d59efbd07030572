/* For a set that keeps two 16-bit sums in a lane: one of the quads' front pairs, and one of their back pairs.
 * They wrap around on the way, and end within range because of the limits in kernels.h. */

INLINE int32_t first_sum(int32_t front, int32_t back) { return (int32_t)((uint16_t)front | (uint32_t)back << 16); }
