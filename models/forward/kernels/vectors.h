/* Vectors as wide as the processor's, in the extension that GCC and Clang share. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define W 16
#elif defined(__AVX__)
#define W 8
#else
#define W 4
#endif
#define LOG2E 1.44269504088896341f
#define EACH(i, n) _Pragma("GCC unroll 32") for (int i = 0; i < (n); i++)

typedef float vec __attribute__((vector_size(4 * W)));
typedef int ivec __attribute__((vector_size(4 * W)));

static inline vec splat(float x) { return x - (vec){0}; }

static inline vec choose(ivec test, vec yes, vec no) {
    return (vec)((test & (ivec)yes) | (~test & (ivec)no));
}

static inline ivec positions(int first) {
    ivec lanes;
    EACH(l, W) lanes[l] = l;
    return lanes + first;
}

/* 2^x for x <= 0, to 2e-7; exactly 0 below 2^-60, which keeps products clear of denormals. */
static inline vec exp2v(vec x) {
    vec shifted = x + 12582912.0f; /* 1.5 * 2^23 rounds x into the low bits */
    vec f = x - (shifted - 12582912.0f);
    vec p = splat(1.5403530e-4f);
    p = p * f + 1.3333558e-3f;
    p = p * f + 9.6181291e-3f;
    p = p * f + 5.5504109e-2f;
    p = p * f + 2.4022651e-1f;
    p = p * f + 6.9314718e-1f;
    p = p * f + 1.0f;
    vec power = (vec)(((ivec)shifted + 127) << 23);
    return choose(x < -60.0f, splat(0), p * power);
}

/* Gradients behind a sharp softmax get so small that x86 computes them in slow microcode. A kernel
 * treats those as zero, and hands the thread back with the mode that it had. */
#if defined(__SSE2__)
static inline unsigned flush_denormals(void) {
    unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040);
    return mode;
}
static inline void restore_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
static inline unsigned flush_denormals(void) { return 0; }
static inline void restore_mode(unsigned mode) { (void)mode; }
#endif
