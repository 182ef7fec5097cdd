// The operations on plain integers that C lacks, or leaves undefined for some operands.
#include <stdint.h>

/* Divides and rounds towards zero. A divisor of 0 gives 0, and the lowest number wraps round. */
static inline int64_t divide(int64_t a, int64_t b) {
  return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

/* Gives the remainder that has the sign of the divisor. */
static inline int64_t modulo(int64_t a, int64_t b) {
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* Divides and rounds down. */
static inline int64_t floor_divide(int64_t a, int64_t b) {
  return divide(a, b) - ((a < 0) != (b < 0) && modulo(a, b) != 0);
}

/* Gives the smaller of two sizes. */
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
