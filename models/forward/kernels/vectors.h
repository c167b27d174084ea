/* Vectors as wide as the processor's, in the extension that GCC and Clang share. */
#include <math.h>
#include <string.h>

#if defined(__AVX512F__)
#define W 16
#elif defined(__AVX__)
#define W 8
#else
#define W 4
#endif
#define LOG2E 1.44269504088896341f
/* A loop of a constant length, unrolled. Clang reads GCC's words as a step of 32, before inlining. */
#if defined(__clang__)
#define EACH(i, n) _Pragma("clang loop unroll(full)") for (int i = 0; i < (n); i++)
#else
#define EACH(i, n) _Pragma("GCC unroll 32") for (int i = 0; i < (n); i++)
#endif
#define INLINE static inline __attribute__((always_inline))

/* With a float's alignment, a vector can be read at any place of an array. */
typedef float vec __attribute__((vector_size(4 * W), aligned(4)));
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

/* b where either is NaN. */
static inline vec larger(vec a, vec b) {
#if W == 8
    return __builtin_ia32_maxps256(a, b);
#else
    return choose(a > b, a, b);
#endif
}

static inline float total(vec x) {
    typedef float four __attribute__((vector_size(16)));
    union { vec whole; four parts[W / 4]; } u = {x};
    four sum = u.parts[0];
    EACH(i, W / 4 - 1) sum += u.parts[i + 1];
    sum += (four){sum[2], sum[3], sum[2], sum[3]};
    return sum[0] + sum[1];
}

/* sums += a b, where entry (r, k) of a is a[r * a_row + k * a_inner] and the rows of b are b_row
 * apart. `tall` and `wide` must be constants, so that the sums stay in registers. */
INLINE void multiply(int tall, int wide, vec sums[8][4], const float *a, long a_row, long a_inner,
                     const float *b, long b_row, int inner) {
    _Pragma("GCC unroll 4") for (int k = 0; k < inner; k++, a += a_inner, b += b_row) {
        vec right[4];
        EACH(v, wide) right[v] = ((const vec *)b)[v];
        EACH(r, tall) EACH(v, wide) sums[r][v] += a[r * a_row] * right[v];
    }
}

/* x = e^x for n <= 4 vectors with x <= 0, to 3e-7; exactly 0 below e^-42, which keeps products
 * clear of denormals. Each step waits for the last, so the vectors take the steps side by side. */
INLINE void exponentiate(int n, vec *x) {
    float magic = 12582912.0f + 127; /* 1.5 * 2^23 rounds into the low bits; 127: the bias */
    const float terms[] = {1.32647274e-3f, 9.67151288e-3f, 5.55073375e-2f, /* 2^f, minimax */
                           2.40222421e-1f, 6.93146978e-1f, 1};
    vec power[4], f[4], p[4];
    EACH(i, n) power[i] = x[i] * LOG2E + magic;
    EACH(i, n) f[i] = x[i] * LOG2E - (power[i] - magic), p[i] = splat(terms[0]);
    EACH(t, 5) EACH(i, n) p[i] = p[i] * f[i] + terms[t + 1];
    EACH(i, n) x[i] = choose(x[i] < -42.0f, splat(0), p[i] * (vec)((ivec)power[i] << 23));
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
