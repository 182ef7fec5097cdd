// What the kernels ask of a compiler. A model's file gets only the definitions that it uses.
// In this folder each definition starts with a block comment, after an empty line.
#include <stdint.h>

/* Blocks of weights start at whole words. */
#ifdef __GNUC__
#define WORD_ALIGNED __attribute__((aligned(4)))
#else
#define WORD_ALIGNED
#endif

/* This asks gcc to unroll the loop after it, which it does not do by itself at -O2. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__) && !defined(__OPTIMIZE_SIZE__)
#define UNROLLED _Pragma("GCC unroll 8")
#else
#define UNROLLED
#endif

/* This is 1 where the integer kernels can use the DSP instructions of a Cortex-M4, M7 or M33. */
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_SIMD32) && \
    defined(__ARM_FEATURE_UNALIGNED) && !defined(__ARM_BIG_ENDIAN)
#define HAS_ARM_DSP 1
#else
#define HAS_ARM_DSP 0
#endif

/* This is 1 on a Cortex-M that has a floating-point unit, and no vectors of floats. */
#if defined(__GNUC__) && defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M' && \
    defined(__ARM_FP) && defined(__ARM_FEATURE_FMA) && \
    !(defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2))
#define HAS_SCALAR_ARM_FPU 1
#else
#define HAS_SCALAR_ARM_FPU 0
#endif
