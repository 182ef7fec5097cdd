// The kernels that compute in fixed point. lowering/primitives.py has each of them in NumPy.
#include "compiler.h"

/* Multiplies 4 rows by x, and returns the weights after theirs. Each pair of columns lies as
   a0 b0 a1 b1 c0 d0 c1 d1, where a to d are the rows. An odd last column lies as a b c d. */
#if HAS_ARM_DSP
#define ADD_2_COLUMNS                                                  \
  "ldr %[pair], [%[x]], #4\n"                                          \
  "ldrd %[ab], %[cd], [%[w]], #8\n"                                    \
  "sxtb16 %[row], %[ab]\n smlad %[a], %[row], %[pair], %[a]\n"         \
  "sxtb16 %[row], %[ab], ror #8\n smlad %[b], %[row], %[pair], %[b]\n" \
  "sxtb16 %[row], %[cd]\n smlad %[c], %[row], %[pair], %[c]\n"         \
  "sxtb16 %[row], %[cd], ror #8\n smlad %[d], %[row], %[pair], %[d]\n"
#endif
static inline const int8_t *multiply_4_rows(int32_t sums[4], const int8_t *w, const int16_t *x,
                                            int columns) {
  int32_t a = 0, b = 0, c = 0, d = 0;
#if HAS_ARM_DSP
  int32_t pair, ab, cd, row;
  __asm__("   subs %[left], #8\n"
          "   blt 2f\n"
          "1:" ADD_2_COLUMNS ADD_2_COLUMNS ADD_2_COLUMNS ADD_2_COLUMNS
          "   subs %[left], #8\n"
          "   bge 1b\n"
          "2: adds %[left], #6\n"
          "   blt 4f\n"
          "3:" ADD_2_COLUMNS
          "   subs %[left], #2\n"
          "   bge 3b\n"
          "4:"
          : [a] "+r"(a), [b] "+r"(b), [c] "+r"(c), [d] "+r"(d), [w] "+r"(w), [x] "+r"(x),
            [left] "+r"(columns), [pair] "=r"(pair), [ab] "=r"(ab), [cd] "=r"(cd), [row] "=r"(row)
          :
          : "cc", "memory");
#else
  for (; columns >= 2; columns -= 2, x += 2, w += 8) {
    a += w[0] * x[0] + w[2] * x[1], b += w[1] * x[0] + w[3] * x[1];
    c += w[4] * x[0] + w[6] * x[1], d += w[5] * x[0] + w[7] * x[1];
  }
#endif
  if (columns & 1) a += w[0] * *x, b += w[1] * *x, c += w[2] * *x, d += w[3] * *x, w += 4;
  sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
  return w;
}

/* Computes start + sum * factor / 2^32, rounded. */
static inline int32_t add_scaled(int32_t start, int32_t sum, int32_t factor) {
#if HAS_ARM_DSP
  __asm__("smmlar %0, %0, %1, %2" : "+r"(sum) : "r"(factor), "r"(start));
  return sum;
#else
  return start + (int32_t)(((int64_t)sum * factor + 0x80000000) >> 32);
#endif
}

/* Sets y = start + (w x) * factors / 2^32. The rows lie in blocks of 4, and any that are left over
   one by one. With 504 columns at most, no sum overflows. */
static void multiply_integers(int32_t *y, const int32_t *start, const int8_t *w,
                              const int32_t *factors, const int16_t *x, int rows, int columns) {
  for (const int32_t *end = y + (rows & ~3); y != end; y += 4, start += 4, factors += 4) {
    int32_t sums[4];
    w = multiply_4_rows(sums, w, x, columns);
    const int32_t a = add_scaled(start[0], sums[0], factors[0]);
    const int32_t b = add_scaled(start[1], sums[1], factors[1]);
    const int32_t c = add_scaled(start[2], sums[2], factors[2]);
    const int32_t d = add_scaled(start[3], sums[3], factors[3]);
    y[0] = a, y[1] = b, y[2] = c, y[3] = d;
  }
  for (rows &= 3; rows > 0; rows--) {
    int32_t sum = 0;
    for (int k = 0; k < columns; k++) sum += *w++ * x[k];
    *y++ = add_scaled(*start++, sum, *factors++);
  }
}

/* Limits x to a range. */
static inline int32_t clamp(int32_t x, int32_t low, int32_t high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

/* Limits a 64-bit x to a range. */
static inline int64_t clamp64(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

/* Limits x to the range of 8, 16 or 21 bits. */
static inline int32_t saturate(int32_t x, int bits) {
#if HAS_ARM_DSP
  if (bits == 8) __asm__("ssat %0, #8, %1" : "=r"(x) : "r"(x));
  if (bits == 16) __asm__("ssat %0, #16, %1" : "=r"(x) : "r"(x));
  if (bits == 21) __asm__("ssat %0, #21, %1" : "=r"(x) : "r"(x));
  return x;
#else
  const int32_t high = (1 << (bits - 1)) - 1;
  x = x < ~high ? ~high : x;
  return x > high ? high : x;
#endif
}

/* Divides by 2^bits and rounds. Halves go up. */
static inline int32_t shift(int32_t x, int bits) { return (x + (1 << (bits - 1))) >> bits; }

/* Divides a 64-bit x by 2^bits and rounds. Halves go up. */
static inline int64_t shift64(int64_t x, int bits) {
  return (x + (INT64_C(1) << (bits - 1))) >> bits;
}

/* Computes a gate's function, which the table has from -16 to 16 in steps of 1/16. Its entries, x
   and the result have 16 fractional bits. */
static inline int32_t interpolate(const uint16_t *table, int32_t x) {
  x = saturate(x, 21);
  const uint16_t *knot = table + 256 + (x >> 12);
  return knot[0] + (((knot[1] - knot[0]) * (x & 4095) + 2048) >> 12);
}

/* Computes 2^-x with 30 fractional bits. x has 16, and is below 31. */
static inline int32_t exp2_of_negative(int32_t x) {
  static const int32_t series[] = {-1022902, 9905155, -59392554, 257897349, -744258022, 1 << 30};
  int32_t sum = series[0];
  for (int k = 1; k < 6; k++) sum = series[k] + (int32_t)(((int64_t)sum * (x & 65535)) >> 16);
  return sum >> (x >> 16);
}

/* Computes log2(x) with 16 fractional bits, for a positive x. Each squaring gives one bit. */
static int32_t log2_of(int64_t x) {
  int32_t result = 30;
  for (; x >= INT64_C(1) << 31; x >>= 1) result++;
  for (; x < INT64_C(1) << 30; x <<= 1) result--;
  for (int bit = 0; bit < 16; bit++) {
    x = x * x >> 30;
    result = 2 * result + (int32_t)(x >> 31);
    x >>= x >> 31;
  }
  return result;
}

/* Computes a square root, rounded down. */
static int32_t root_of(int64_t x) {
  int32_t root = 0;
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    if ((int64_t)(root | bit) * (root | bit) <= x) root |= bit;
  }
  return root;
}
