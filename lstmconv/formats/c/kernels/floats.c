// The kernels that compute in floats.
#include "compiler.h"

/* Sets y = start + w x for 8 rows, whose weights lie column after column. */
#if HAS_SCALAR_ARM_FPU
#define ADD_COLUMN(x)                                       \
  "vldmia %[w]!, {s8-s15}\n"                                \
  "vfma.f32 s0, s8, " x "\n vfma.f32 s1, s9, " x "\n"       \
  "vfma.f32 s2, s10, " x "\n vfma.f32 s3, s11, " x "\n"     \
  "vfma.f32 s4, s12, " x "\n vfma.f32 s5, s13, " x "\n"     \
  "vfma.f32 s6, s14, " x "\n vfma.f32 s7, s15, " x "\n"
static inline void multiply_8_rows(float *y, const float *start, const float *w, const float *x,
                                   int columns) {
  __asm__ volatile(
      "   vldmia %[start], {s0-s7}\n"
      "   subs %[left], #4\n"
      "   blt 2f\n"
      "1: vldmia %[x]!, {s16-s19}\n"
      ADD_COLUMN("s16") ADD_COLUMN("s17") ADD_COLUMN("s18") ADD_COLUMN("s19")
      "   subs %[left], #4\n"
      "   bge 1b\n"
      "2: adds %[left], #4\n"
      "   beq 4f\n"
      "3: vldmia %[x]!, {s16}\n"
      ADD_COLUMN("s16")
      "   subs %[left], #1\n"
      "   bne 3b\n"
      "4: vstmia %[y], {s0-s7}\n"
      : [w] "+&r"(w), [x] "+&r"(x), [left] "+&r"(columns)
      : [y] "r"(y), [start] "r"(start)
      : "s0", "s1", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11", "s12", "s13",
        "s14", "s15", "s16", "s17", "s18", "s19", "cc", "memory");
}
#elif defined(__GNUC__) && (defined(__SSE2__) || defined(__ARM_NEON) || defined(__ARM_FEATURE_MVE))
#ifdef __AVX__
#define LANES 8
#else
#define LANES 4
#endif
typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
static inline void multiply_8_rows(float *y, const float *start, const float *w, const float *x,
                                   int columns) {
  /* Each of the sums takes every fourth column, so that none waits for another. */
  enum { PARTS = 8 / LANES };
  const lanes *column = (const lanes *)w;
  lanes a[2] = {{0}}, b[2] = {{0}}, c[2] = {{0}}, d[2] = {{0}};
  for (; columns >= 4; columns -= 4, x += 4, column += 4 * PARTS) {
    for (int k = 0; k < PARTS; k++) {
      a[k] += column[k] * x[0];
      b[k] += column[PARTS + k] * x[1];
      c[k] += column[2 * PARTS + k] * x[2];
      d[k] += column[3 * PARTS + k] * x[3];
    }
  }
  for (; columns > 0; columns--, x++, column += PARTS) {
    for (int k = 0; k < PARTS; k++) a[k] += column[k] * x[0];
  }
  for (int k = 0; k < PARTS; k++) {
    ((lanes *)y)[k] = ((const lanes *)start)[k] + ((a[k] + b[k]) + (c[k] + d[k]));
  }
}
#else
static inline void multiply_8_rows(float *y, const float *start, const float *w, const float *x,
                                   int columns) {
  float a = start[0], b = start[1], c = start[2], d = start[3];
  float e = start[4], f = start[5], g = start[6], h = start[7];
  for (; columns > 0; columns--, x++, w += 8) {
    a += w[0] * *x, b += w[1] * *x, c += w[2] * *x, d += w[3] * *x;
    e += w[4] * *x, f += w[5] * *x, g += w[6] * *x, h += w[7] * *x;
  }
  y[0] = a, y[1] = b, y[2] = c, y[3] = d, y[4] = e, y[5] = f, y[6] = g, y[7] = h;
}
#endif

/* Sets y = start + w x. The rows lie in blocks of 8, and any that are left over one by one. */
static void multiply_floats(float *y, const float *start, const float *w, const float *x,
                            int rows, int columns) {
  for (; rows >= 8; rows -= 8, y += 8, start += 8, w += 8 * columns) {
    multiply_8_rows(y, start, w, x, columns);
  }
  for (; rows > 0; rows--) {
    float sum = *start++;
    for (int k = 0; k < columns; k++) sum += *w++ * x[k];
    *y++ = sum;
  }
}

/* Does what multiply_floats does, with 8-bit weights that have a scale for each row. */
static void multiply_floats_by_int8(float *y, const float *start, const int8_t *w,
                                    const float *scales, const float *x, int rows, int columns) {
  for (; rows >= 8; rows -= 8) {
    float sums[8] = {0};
    for (int k = 0; k < columns; k++, w += 8) {
      sums[0] += w[0] * x[k], sums[1] += w[1] * x[k], sums[2] += w[2] * x[k];
      sums[3] += w[3] * x[k], sums[4] += w[4] * x[k], sums[5] += w[5] * x[k];
      sums[6] += w[6] * x[k], sums[7] += w[7] * x[k];
    }
    for (int row = 0; row < 8; row++) *y++ = *start++ + sums[row] * *scales++;
  }
  for (; rows > 0; rows--) {
    float sum = 0;
    for (int k = 0; k < columns; k++) sum += *w++ * x[k];
    *y++ = *start++ + sum * *scales++;
  }
}

/* Computes exp(x) - 1 to the last digits of a float. Beyond 87, x counts as 87. It has no branch,
   so compilers vectorize the loops around it. */
static inline float exp_minus_1(float x) {
  union { float real; int32_t whole; uint32_t bits; } given, rounded, power;
  given.real = x;
  const int32_t size = given.whole & 0x7FFFFFFF, excess = size - 0x42AE0000;
  given.whole -= (uint32_t)excess <= 0x7F800000 - 0x42AE0000 ? excess : 0; /* NaN stays */
  /* x = n log(2) + r. Adding 1.5 * 2^23 leaves n in the lowest bits. */
  rounded.real = given.real * 1.44269504f + 12582912.f;
  const float n = (float)((rounded.whole & 0x7FFFFF) - 0x400000);
  const float r = given.real - n * 0.693359375f + n * 2.12194440e-4f;
  const float rest = 0.16666541f + r * (4.1666478e-2f + r * (8.366785e-3f + r * 1.3933677e-3f));
  power.bits = (rounded.bits + 127) << 23;
  return power.real * (r + r * r * (0.5f + r * rest)) + (power.real - 1);
}

/* Computes 1 / (1 + exp(-x)). */
static inline float sigmoid_of(float x) { return 1 / (2 + exp_minus_1(-x)); }

/* Computes tanh(x), several times as fast as the C library. */
static inline float tanh_of(float x) {
  const float grown = exp_minus_1(2 * x);
  return grown / (grown + 2);
}

/* Rounds to the nearest integer from low to high. Halves go to the even one, and NaN gives low. */
static inline int32_t quantize(float x, int32_t low, int32_t high) {
  if (!(x > (float)low)) return low;
  if (x >= (float)high) return high;
  const int32_t whole = (int32_t)x;
  const float rest = x - (float)whole;
  if (whole & 1) return whole + (rest >= 0.5f) - (rest <= -0.5f);
  return whole + (rest > 0.5f) - (rest < -0.5f);
}
