// The kernels that compute in fixed point. lowering/primitives.py has each of them in NumPy.
#include "compiler.h"

/* Does what multiply_integers does, for whole blocks of 4 rows. In a block whose rows are a to d,
   each pair of columns lies as a0 b0 a1 b1 c0 d0 c1 d1, and an odd last column as a b c d. */
#if HAS_ARM_DSP
#define ADD_2_COLUMNS                                                  \
  "ldr %[pair], [%[x]], #4\n ldrd %[ab], %[cd], [%[w]], #8\n"          \
  "sxtb16 %[row], %[ab]\n smlad %[a], %[row], %[pair], %[a]\n"         \
  "sxtb16 %[row], %[ab], ror #8\n smlad %[b], %[row], %[pair], %[b]\n" \
  "sxtb16 %[row], %[cd]\n smlad %[c], %[row], %[pair], %[c]\n"         \
  "sxtb16 %[row], %[cd], ror #8\n smlad %[d], %[row], %[pair], %[d]\n"
/* Between blocks, x points into start and left into factors. */
#define SCALE_2_ROWS(first, second)                                    \
  "ldrd %[ab], %[cd], [%[x]], #8\n ldrd %[pair], %[row], [%[left]], #8\n" \
  "smmlar " first ", " first ", %[pair], %[ab]\n smmlar " second ", " second ", %[row], %[cd]\n"
static void multiply_blocks(int32_t *y, const int32_t *start, const int8_t *w,
                            const int32_t *factors, const int16_t *x, int rows, int columns) {
  /* The registers are all needed for a block, so these wait in memory. */
  uintptr_t kept[] = {(uintptr_t)start, (uintptr_t)factors, (uintptr_t)y, (uintptr_t)(y + rows),
                      (uintptr_t)x, (uintptr_t)columns};
  int32_t a, b, c, d, pair, ab, cd, row;
  __asm__ volatile(
      "0: movs %[a], #0\n movs %[b], #0\n movs %[c], #0\n movs %[d], #0\n"
      "   subs %[left], #8\n blt 2f\n"
      "1:" ADD_2_COLUMNS ADD_2_COLUMNS ADD_2_COLUMNS ADD_2_COLUMNS
      "   subs %[left], #8\n bge 1b\n"
      "2: adds %[left], #7\n blt 5f\n beq 4f\n" /* it is now one less than the columns left */
      "3:" ADD_2_COLUMNS
      "   subs %[left], #2\n bgt 3b\n blt 5f\n"
      "4: ldrsh %[pair], [%[x]]\n ldr %[row], [%[w]], #4\n"
      "   sxtb16 %[ab], %[row]\n sxtb16 %[cd], %[row], ror #8\n"
      "   smlabb %[a], %[ab], %[pair], %[a]\n smlabb %[b], %[cd], %[pair], %[b]\n"
      "   smlatb %[c], %[ab], %[pair], %[c]\n smlatb %[d], %[cd], %[pair], %[d]\n"
      "5: ldrd %[x], %[left], [%[kept]]\n" /* start and factors */
      SCALE_2_ROWS("%[a]", "%[b]") SCALE_2_ROWS("%[c]", "%[d]")
      "   strd %[x], %[left], [%[kept]]\n"
      "   ldrd %[x], %[left], [%[kept], #8]\n" /* y and its end */
      "   strd %[a], %[b], [%[x]], #8\n strd %[c], %[d], [%[x]], #8\n"
      "   str %[x], [%[kept], #8]\n cmp %[x], %[left]\n"
      "   ldrd %[x], %[left], [%[kept], #16]\n" /* x and columns */
      "   bne 0b\n"
      : [a] "=&r"(a), [b] "=&r"(b), [c] "=&r"(c), [d] "=&r"(d), [pair] "=&r"(pair), [ab] "=&r"(ab),
        [cd] "=&r"(cd), [row] "=&r"(row), [w] "+&r"(w), [x] "+&r"(x), [left] "+&r"(columns)
      : [kept] "r"(kept)
      : "cc", "memory");
}
#else
static void multiply_blocks(int32_t *y, const int32_t *start, const int8_t *w,
                            const int32_t *factors, const int16_t *x, int rows, int columns) {
  for (; rows > 0; rows -= 4) {
    int32_t a = 0, b = 0, c = 0, d = 0;
    const int16_t *next = x;
    for (int left = columns; left >= 2; left -= 2, next += 2, w += 8) {
      a += w[0] * next[0] + w[2] * next[1], b += w[1] * next[0] + w[3] * next[1];
      c += w[4] * next[0] + w[6] * next[1], d += w[5] * next[0] + w[7] * next[1];
    }
    if (columns & 1) {
      a += w[0] * *next, b += w[1] * *next, c += w[2] * *next, d += w[3] * *next, w += 4;
    }
    const int32_t sums[4] = {a, b, c, d};
    for (int k = 0; k < 4; k++) {
      *y++ = *start++ + (int32_t)(((int64_t)sums[k] * *factors++ + 0x80000000) >> 32);
    }
  }
}
#endif

/* Sets y = start + (w x) * factors / 2^32, rounded. With 504 columns at most, no sum overflows. The
   weights and the factors are padded with zeros to whole blocks. */
static inline void multiply_integers(int32_t *y, const int32_t *start, const int8_t *w,
                                     const int32_t *factors, const int16_t *x, int rows,
                                     int columns) {
  const int whole = rows & ~3;
  if (whole) multiply_blocks(y, start, w, factors, x, whole, columns);
  if (whole < rows) {
    static const int32_t zeros[4] = {0, 0, 0, 0};
    int32_t last[4];
    multiply_blocks(last, zeros, w + whole * columns, factors + whole, x, 4, columns);
    for (int k = whole; k < rows; k++) y[k] = start[k] + last[k - whole];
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

/* Computes a gate's function less a half, which the table has from -16 to 16 in steps of 1/16. Its
   entries, x and the result have 16 fractional bits. */
static inline int32_t interpolate(const int16_t *table, int32_t x) {
  x = saturate(x, 21);
#if HAS_ARM_DSP
  int32_t sum;
  __asm__("ldr %0, [%1, %2, lsl #1]\n smlad %0, %0, %3, %4" /* both knots times their shares */
          : "=&r"(sum)
          : "r"(table + 256), "r"(x >> 12), "r"((x & 4095) * 65535 + 4096), "r"(2048),
            "m"(*(const int16_t(*)[513])table));
  return sum >> 12;
#else
  const int16_t *knot = table + 256 + (x >> 12);
  return knot[0] + (((knot[1] - knot[0]) * (x & 4095) + 2048) >> 12);
#endif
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
