/* Norm, linear layer and optionally activation and a second linear layer, forward and backward.
 *
 * In a small transformer these cost more in memory traffic and dispatch than in arithmetic. So a
 * tile of rows goes through all of them inside the cache, and the backward pass computes the hidden
 * layer again. `dense.py` has the same computation in torch, for every other case.
 */
#include "vectors.h"

#define TILE 96
#define UNIT (W < 8 ? 8 : W) /* widths are padded with zeros to a multiple of this */
#define WIDEST (W == 8 ? 3 : 4) /* vectors of a block of sums that fit the registers */
#define INLINE static inline __attribute__((always_inline))

enum { NO_NORM, LAYER_NORM, RMS_NORM };
enum { RELU, GELU, GELU_TANH, SILU };
enum { X, GAIN, BIAS, W1, B1, W2, B2, ARRAYS }; /* any but X, W1 and B1 may be NULL */

typedef struct {
    float *at;
    int rows, columns, stride;
} Matrix;

static int padded(int n) { return (n + UNIT - 1) / UNIT * UNIT; }
INLINE vec *row(Matrix m, int r) { return (vec *)(m.at + (long)r * m.stride); }
INLINE int vectors(Matrix m) { return padded(m.columns) / W; }

/* The next piece of a zeroed arena. The odd stride keeps rows out of each other's cache sets. */
static Matrix carve(float *arena, long *used, int rows, int columns) {
    Matrix m = {arena ? arena + *used : NULL, rows, columns, padded(columns)};
    m.stride += m.stride % 64 ? 0 : UNIT;
    *used += (long)(rows == 1 ? 1 : padded(rows)) * m.stride;
    return m;
}

static void load(Matrix m, const float *from, int rows) {
    for (int r = 0; from && r < rows; r++)
        memcpy(row(m, r), from + (long)r * m.columns, sizeof(float) * m.columns);
    if (rows < m.rows) memset(row(m, rows), 0, sizeof(float) * (m.rows - rows) * m.stride);
}

static void store(float *to, Matrix m, int rows) {
    for (int r = 0; r < rows; r++)
        memcpy(to + (long)r * m.columns, row(m, r), sizeof(float) * m.columns);
}

static void load_transposed(Matrix m, const float *from) {
    for (int r = 0; from && r < m.rows; r++)
        for (int c = 0; c < m.columns; c++) m.at[r * m.stride + c] = from[c * m.rows + r];
}

INLINE void panel(int tall, int wide, int first, Matrix c, Matrix start, const float *a,
                  long a_row, long a_inner, Matrix b) {
    for (int top = 0; top < c.rows; top += tall) {
        vec sums[8][4];
        EACH(r, tall) EACH(v, wide) sums[r][v] = row(start, top + r)[first + v];
        const float *left = a + top * a_row;
        for (int k = 0; k < b.rows; k++, left += a_inner) {
            const vec *right = row(b, k) + first;
            EACH(r, tall) EACH(v, wide) sums[r][v] += left[r * a_row] * right[v];
        }
        EACH(r, tall) EACH(v, wide) row(c, top + r)[first + v] = sums[r][v];
    }
}

/* c = start + a b, where entry (r, k) of a is a[r * a_row + k * a_inner]. */
static void product(Matrix c, Matrix start, const float *a, long a_row, long a_inner, Matrix b) {
    if (start.rows == 1) start.stride = 0;
    for (int first = 0, left; (left = vectors(c) - first) > 0; first += WIDEST) {
        if (left >= WIDEST) panel(4, WIDEST, first, c, start, a, a_row, a_inner, b);
        else if (left == 3) panel(4, 3, first, c, start, a, a_row, a_inner, b);
        else if (left == 2) panel(W == 8 ? 4 : 8, 2, first, c, start, a, a_row, a_inner, b);
        else panel(8, 1, first, c, start, a, a_row, a_inner, b);
    }
}

INLINE float total(vec x) {
    typedef float four __attribute__((vector_size(16)));
    union { vec whole; four parts[W / 4]; } u = {x};
    four sum = u.parts[0];
    EACH(i, W / 4 - 1) sum += u.parts[i + 1];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE vec absolute(vec x) { return (vec)((ivec)x & 0x7fffffff); }

INLINE vec sigmoid(vec x) {
    vec e = exp2v(-LOG2E * absolute(x));
    return choose(x < 0, e, splat(1)) / (1 + e);
}

/* The activation, and in `slope` its derivative. */
INLINE vec activate(int kind, vec x, vec *slope) {
    if (kind == RELU) {
        *slope = choose(x > 0, splat(1), splat(0));
        return choose(x < 0, splat(0), x);
    }
    if (kind == GELU) { /* the normal distribution by Abramowitz and Stegun 26.2.17, to 8e-8 */
        vec t = 1 / (1 + 0.2316419f * absolute(x));
        vec density = 0.39894228f * exp2v(-0.5f * LOG2E * x * x);
        vec p = ((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f;
        vec tail = density * t * (p * t + 0.319381530f), below = choose(x < 0, tail, 1 - tail);
        *slope = below + x * density;
        return x * below;
    }
    float linear = kind == SILU ? 1 : 1.59576912f, cubic = kind == SILU ? 0 : 0.07135482f;
    vec s = sigmoid(x * (linear + cubic * x * x));
    *slope = s + x * s * (1 - s) * (linear + 3 * cubic * x * x);
    return x * s;
}

INLINE void activate_all(int kind, Matrix hidden, Matrix *gradient) {
    vec slope;
    for (int r = 0, n = vectors(hidden); r < TILE; r++) {
        vec *h = row(hidden, r), *g = gradient ? row(*gradient, r) : NULL;
        if (g) for (int v = 0; v < n; v++) h[v] = activate(kind, h[v], &slope), g[v] *= slope;
        else for (int v = 0; v < n; v++) h[v] = activate(kind, h[v], &slope);
    }
}

static void activation(int kind, Matrix hidden, Matrix *gradient) {
    if (kind == RELU) activate_all(RELU, hidden, gradient);
    else activate_all(kind, hidden, gradient);
}

static void add_rows(Matrix sum, Matrix m) {
    for (int v = 0; v < vectors(m); v++) {
        vec column = row(sum, 0)[v];
        for (int r = 0; r < TILE; r++) column += row(m, r)[v];
        row(sum, 0)[v] = column;
    }
}

/* What one thread needs. `given` and `grad` are indexed like the arguments; X is a tile. */
typedef struct {
    Matrix given[ARRAYS], grad[ARRAYS], zero, w1t, w2t, normed, hidden, grad_hidden, out;
    float scale[TILE];
} Work;

static long lay_out(Work *w, float *arena, int d_in, int d_hidden, int d_out, int backward) {
    int shapes[ARRAYS][2] = {{TILE, d_in},  {1, d_in},         {1, d_in}, {d_in, d_hidden},
                             {1, d_hidden}, {d_hidden, d_out}, {1, d_out}};
    long used = 0;
    for (int i = 0; i < ARRAYS; i++) w->given[i] = carve(arena, &used, shapes[i][0], shapes[i][1]);
    w->normed = carve(arena, &used, TILE, d_in), w->hidden = carve(arena, &used, TILE, d_hidden);
    w->out = carve(arena, &used, TILE, d_out);
    if (!backward) return used;
    for (int i = 0; i < ARRAYS; i++) w->grad[i] = carve(arena, &used, shapes[i][0], shapes[i][1]);
    w->w1t = carve(arena, &used, d_hidden, d_in), w->w2t = carve(arena, &used, d_out, d_hidden);
    w->grad_hidden = carve(arena, &used, TILE, d_hidden);
    w->zero = carve(arena, &used, 1, d_in + d_hidden);
    return used;
}

/* Standardise the tile in place, and put it with gain and bias into `normed`. */
static void normalise(Work *w, int norm, float eps) {
    Matrix x = w->given[X];
    float share = 1.0f / x.columns;
    for (int r = 0, n = vectors(x); r < TILE; r++) {
        vec *at = row(x, r), sum = {0}, squares = {0};
        for (int v = 0; norm == LAYER_NORM && v < n; v++) sum += at[v];
        vec mean = splat(total(sum) * share);
        for (int v = 0; v < n; v++) {
            at[v] -= choose(positions(v * W) < x.columns, mean, splat(0));
            squares += at[v] * at[v];
        }
        w->scale[r] = total(squares) * share + eps;
    }
    for (int r = 0; r < TILE; r++) w->scale[r] = 1 / sqrtf(w->scale[r]);
    for (int r = 0, n = vectors(x); r < TILE; r++)
        for (int v = 0; v < n; v++) {
            vec unit = row(x, r)[v] *= w->scale[r];
            row(w->normed, r)[v] = unit * row(w->given[GAIN], 0)[v] + row(w->given[BIAS], 0)[v];
        }
}

static void normalise_backward(Work *w, int norm) {
    Matrix x = w->given[X];
    float share = 1.0f / x.columns;
    add_rows(w->grad[BIAS], w->grad[X]);
    for (int r = 0, n = vectors(x); r < TILE; r++) {
        vec *unit = row(x, r), *g = row(w->grad[X], r), sum = {0}, along = {0};
        for (int v = 0; v < n; v++) {
            row(w->grad[GAIN], 0)[v] += g[v] * unit[v];
            g[v] *= row(w->given[GAIN], 0)[v];
            sum += g[v], along += g[v] * unit[v];
        }
        float mean = norm == LAYER_NORM ? total(sum) * share : 0, slope = total(along) * share;
        for (int v = 0; v < n; v++) g[v] = (g[v] - mean - slope * unit[v]) * w->scale[r];
    }
}

static void run(Work *w, const float *const *given, float *out, const float *grad_out,
                float *grad_x, long first, long last, int norm, float eps, int act) {
    Matrix *m = w->given, *g = w->grad, in = norm ? w->normed : m[X], h = w->hidden;
    int two = given[W2] != NULL, d_in = in.columns, d_last = two ? w->out.columns : h.columns;
    for (int c = 0; c < d_in; c++) m[GAIN].at[c] = 1;
    for (int i = GAIN; i < ARRAYS; i++) load(m[i], given[i], m[i].rows);
    if (grad_out) load_transposed(w->w1t, given[W1]), load_transposed(w->w2t, given[W2]);
    for (long top = first; top < last; top += TILE) {
        int rows = last - top < TILE ? last - top : TILE;
        load(m[X], given[X] + top * d_in, rows);
        if (norm) normalise(w, norm, eps);
        if (two || !grad_out) product(h, m[B1], in.at, in.stride, 1, m[W1]);
        if (!grad_out) {
            if (two) activation(act, h, NULL), product(w->out, m[B2], h.at, h.stride, 1, m[W2]);
            store(out + top * d_last, two ? w->out : h, rows);
            continue;
        }
        Matrix gh = w->grad_hidden;
        load(two ? w->out : gh, grad_out + top * d_last, rows);
        if (two) {
            product(gh, w->zero, w->out.at, w->out.stride, 1, w->w2t);
            activation(act, h, &gh);
            product(g[W2], g[W2], h.at, 1, h.stride, w->out), add_rows(g[B2], w->out);
        }
        product(g[W1], g[W1], in.at, 1, in.stride, gh), add_rows(g[B1], gh);
        product(g[X], w->zero, gh.at, gh.stride, 1, w->w1t);
        if (norm) normalise_backward(w, norm);
        store(grad_x + top * d_in, g[X], rows);
    }
}

static int one_run(const float *const *given, float *out, const float *grad_out,
                   float *const *grads, long rows, int d_in, int d_hidden, int d_out, int norm,
                   float eps, int act, int threads) {
    long tiles = (rows + TILE - 1) / TILE;
    int backward = grad_out != NULL, parts = tiles < 2 * threads ? 1 : threads;
    Work work[parts];
    long size = lay_out(work, NULL, d_in, d_hidden, d_out, backward);
    float *arena = aligned_alloc(sizeof(vec), sizeof(float) * size * parts);
    if (!arena) return 1;
#pragma omp parallel for num_threads(parts) schedule(static)
    for (int p = 0; p < parts; p++) {
        long first = tiles * p / parts * TILE, last = tiles * (p + 1) / parts * TILE;
        unsigned mode = flush_denormals();
        memset(arena + p * size, 0, sizeof(float) * size);
        lay_out(work + p, arena + p * size, d_in, d_hidden, d_out, backward);
        run(work + p, given, out, grad_out, backward ? grads[X] : NULL, first,
            last < rows ? last : rows, norm, eps, act);
        restore_mode(mode);
    }
    for (int i = GAIN; backward && i < ARRAYS; i++) {
        if (!given[i]) continue;
        Matrix sum = work[0].grad[i];
        for (int p = 1; p < parts; p++)
            for (long v = 0; v < (long)sum.rows * sum.stride / W; v++)
                row(sum, 0)[v] += row(work[p].grad[i], 0)[v];
        store(grads[i], sum, sum.rows);
    }
    free(arena);
    return 0;
}

/* Forward when grad_out is NULL, else backward into `grads`. Returns 1 when memory ran out. Every
 * array holds `runs` runs, one after the other. All widths are at least 2, and d_out is 0 without
 * a second layer. */
int dense(const float *const *given, float *out, const float *grad_out, float *const *grads,
          int runs, long rows, int d_in, int d_hidden, int d_out, int norm, float eps, int act,
          int threads) {
    long sizes[ARRAYS] = {rows * d_in, d_in, d_in, d_in * d_hidden, d_hidden, d_hidden * d_out, d_out};
    for (int r = 0; r < runs; r++) {
        const float *own[ARRAYS];
        float *into[ARRAYS];
        for (int i = 0; i < ARRAYS; i++) {
            own[i] = given[i] ? given[i] + r * sizes[i] : NULL;
            into[i] = grads[i] ? grads[i] + r * sizes[i] : NULL;
        }
        long first = r * rows * (d_out ? d_out : d_hidden);
        if (one_run(own, out ? out + first : NULL, grad_out ? grad_out + first : NULL, into, rows,
                    d_in, d_hidden, d_out, norm, eps, act, threads))
            return 1;
    }
    return 0;
}
