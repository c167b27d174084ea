/* Norm, linear layer and optionally activation and a second linear layer, forward and backward.
 *
 * In a small transformer these cost more in memory traffic and dispatch than in arithmetic. So a
 * tile of rows goes through all of them inside the cache, and the backward pass computes the hidden
 * layer again. `dense.py` has the same computation in torch, for every other case.
 */
#include "vectors.h"
#include "threads.h"

#define TILE 48
#define UNIT (W < 8 ? 8 : W) /* widths are padded with zeros to a multiple of this */
#define FEW_REGISTERS (W == 8) /* 16 rather than 32 */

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

/* Rows move as whole vectors, which reach into the next rows. Only the last few can't. */
INLINE int roomy_rows(Matrix m, int rows) {
    return m.columns ? rows - (padded(m.columns) - 1) / m.columns : 0; /* an absent layer has none */
}

static void load(Matrix m, const float *from, int rows) {
    int r = 0, n = vectors(m), roomy = roomy_rows(m, rows);
    if (!from) return;
    for (int v = 0; v < n; v++) {
        ivec inside = positions(v * W) < m.columns;
        for (r = 0; r < roomy; r++)
            row(m, r)[v] = choose(inside, ((const vec *)(from + r * m.columns))[v], splat(0));
    }
    for (; r < rows; r++) memcpy(row(m, r), from + r * m.columns, sizeof(float) * m.columns);
    if (rows < m.rows) memset(row(m, rows), 0, sizeof(float) * (m.rows - rows) * m.stride);
}

static void store(float *to, Matrix m, int rows) {
    int r = 0, roomy = roomy_rows(m, rows);
    for (int v = vectors(m) - 1; v >= 0; v--) /* padding first, so that it is overwritten */
        for (r = 0; r < roomy; r++) ((vec *)(to + r * m.columns))[v] = row(m, r)[v];
    for (; r < rows; r++) memcpy(to + r * m.columns, row(m, r), sizeof(float) * m.columns);
}

/* A full tile without padding is used where it lies in the caller's array; any other in `tile`. */
static Matrix place(Matrix tile, const float *array, int rows) {
    if (rows < TILE || tile.columns % UNIT) return tile;
    return (Matrix){(float *)array, TILE, tile.columns, tile.columns};
}

static Matrix read_tile(Matrix tile, const float *from, int rows) {
    Matrix m = place(tile, from, rows);
    if (m.at != from) load(m, from, rows);
    return m;
}

static void load_transposed(Matrix m, const float *from) {
    for (int r = 0; from && r < m.rows; r++)
        for (int c = 0; c < m.columns; c++) m.at[r * m.stride + c] = from[c * m.rows + r];
}

static void store_transposed(float *to, Matrix m) {
    for (int r = 0; r < m.rows; r++)
        for (int c = 0; c < m.columns; c++) to[c * m.rows + r] = m.at[r * m.stride + c];
}

INLINE void panel(int tall, int wide, int first, Matrix c, Matrix start, const float *a,
                  long a_row, long a_inner, Matrix b, int relu) {
    const float *right = b.at + first * W;
    for (int top = 0; top < c.rows; top += tall) {
        vec sums[8][4];
        EACH(r, tall) EACH(v, wide) sums[r][v] = row(start, top + r)[first + v];
        multiply(tall, wide, sums, a + top * a_row, a_row, a_inner, right, b.stride, b.rows);
        if (relu) EACH(r, tall) EACH(v, wide) sums[r][v] = larger(splat(0), sums[r][v]);
        EACH(r, tall) EACH(v, wide) row(c, top + r)[first + v] = sums[r][v];
    }
}

/* c = start + a b, perhaps through a ReLU. Entry (r, k) of a is a[r * a_row + k * a_inner]. Each
 * panel has as many sums as fit the registers. */
static void product(Matrix c, Matrix start, const float *a, long a_row, long a_inner, Matrix b,
                    int relu) {
    if (start.rows == 1) start.stride = 0;
#define PANEL(tall, wide) (panel(tall, wide, first, c, start, a, a_row, a_inner, b, relu), wide)
    for (int first = 0, left; (left = vectors(c) - first) > 0;) {
        if (left == 1) first += PANEL(8, 1);
        else if (left >= 4 && !FEW_REGISTERS) first += PANEL(4, 4);
        else if (left != 2 && left != 4) first += PANEL(4, 3);
        else if (c.rows % 6 == 0) first += PANEL(6, 2);
        else first += PANEL(4, 2);
    }
}

INLINE vec absolute(vec x) { return (vec)((ivec)x & 0x7fffffff); }

/* x = activation(x) for four vectors, and in `slope` its derivative. */
INLINE void activate(int kind, vec *x, vec *slope) {
    float linear = kind == SILU ? 1 : 1.59576912f, cubic = kind == SILU ? 0 : 0.07135482f;
    vec e[4];
    EACH(i, 4) {
        vec square = x[i] * x[i];
        e[i] = kind == GELU ? -0.5f * square : -absolute(x[i] * (linear + cubic * square));
    }
    exponentiate(4, e);
    EACH(i, 4) {
        vec share, rise; /* the activation is x * share(x), and `rise` is share's derivative */
        if (kind == GELU) { /* the normal distribution by Abramowitz and Stegun 26.2.17, to 8e-8 */
            vec t = 1 / (1 + 0.2316419f * absolute(x[i]));
            vec p = ((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f;
            rise = 0.39894228f * e[i];
            vec tail = rise * t * (p * t + 0.319381530f);
            share = choose(x[i] < 0, tail, 1 - tail);
        } else { /* a sigmoid */
            share = choose(x[i] < 0, e[i], splat(1)) / (1 + e[i]);
            rise = share * (1 - share) * (linear + 3 * cubic * x[i] * x[i]);
        }
        slope[i] = share + x[i] * rise;
        x[i] *= share;
    }
}

/* Activate `hidden`, and multiply a gradient by the slope. `product` has applied a ReLU already. */
INLINE void activation(int kind, Matrix hidden, Matrix *gradient) {
    for (int r = 0, n = vectors(hidden); r < TILE; r += 4)
        for (int v = 0; v < n; v++) {
            vec x[4], slope[4];
            EACH(i, 4) x[i] = row(hidden, r + i)[v];
            if (kind == RELU) {
                EACH(i, 4) slope[i] = choose(x[i] > 0, splat(1), splat(0));
            } else {
                activate(kind, x, slope);
                EACH(i, 4) row(hidden, r + i)[v] = x[i];
            }
            if (gradient) EACH(i, 4) row(*gradient, r + i)[v] *= slope[i];
        }
}

static void add_rows(Matrix sum, Matrix m) {
    for (int v = 0; v < vectors(m); v++) {
        vec parts[4] = {row(sum, 0)[v]};
        for (int r = 0; r < TILE; r += 4) EACH(i, 4) parts[i] += row(m, r + i)[v];
        row(sum, 0)[v] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
}

/* What one thread needs. `given` and `grad` are indexed like the arguments; X is a tile. The
 * gradient of W2 is transposed, since the wide hidden layer fills vectors better. */
typedef struct {
    Matrix given[ARRAYS], grad[ARRAYS], zero, w1t, w2t, normed, hidden, grad_hidden, out;
    float scale[TILE]; /* 1 / each row's standard deviation */
} Work;

static long lay_out(Work *w, float *arena, int d_in, int d_hidden, int d_out, int backward) {
    int shapes[ARRAYS][2] = {{TILE, d_in},  {1, d_in},         {1, d_in}, {d_in, d_hidden},
                             {1, d_hidden}, {d_hidden, d_out}, {1, d_out}};
    long used = 0;
    for (int i = 0; i < ARRAYS; i++) w->given[i] = carve(arena, &used, shapes[i][0], shapes[i][1]);
    w->normed = carve(arena, &used, TILE, d_in), w->hidden = carve(arena, &used, TILE, d_hidden);
    w->out = carve(arena, &used, TILE, d_out);
    if (!backward) return used;
    shapes[W2][0] = d_out, shapes[W2][1] = d_hidden;
    for (int i = 0; i < ARRAYS; i++) w->grad[i] = carve(arena, &used, shapes[i][0], shapes[i][1]);
    w->w1t = carve(arena, &used, d_hidden, d_in), w->w2t = carve(arena, &used, d_out, d_hidden);
    w->grad_hidden = carve(arena, &used, TILE, d_hidden);
    w->zero = carve(arena, &used, 1, d_in + d_hidden);
    return used;
}

/* Standardise x into the tile X, and put it with gain and bias into `normed`. Rows go four at a
 * time, since a row alone would wait for its own sums. */
static void normalise(Work *w, Matrix x, int norm, float eps) {
    Matrix unit = w->given[X], normed = w->normed;
    float share = 1.0f / x.columns;
    int n = vectors(x);
    for (int r = 0; r < TILE; r += 4) {
        vec means[4] = {0}, squares[4] = {0};
        if (norm == LAYER_NORM) {
            for (int v = 0; v < n; v++) EACH(i, 4) means[i] += row(x, r + i)[v];
            EACH(i, 4) means[i] = splat(total(means[i]) * share);
        }
        for (int v = 0; v < n; v++) {
            ivec inside = positions(v * W) < x.columns;
            EACH(i, 4) {
                vec centred = choose(inside, row(x, r + i)[v] - means[i], splat(0));
                row(unit, r + i)[v] = centred, squares[i] += centred * centred;
            }
        }
        EACH(i, 4) w->scale[r + i] = total(squares[i]);
    }
    for (int r = 0; r < TILE; r++) w->scale[r] = 1 / sqrtf(w->scale[r] * share + eps);
    for (int v = 0; v < n; v++) {
        vec gain = row(w->given[GAIN], 0)[v], bias = row(w->given[BIAS], 0)[v];
        for (int r = 0; r < TILE; r++)
            row(normed, r)[v] = (row(unit, r)[v] *= w->scale[r]) * gain + bias;
    }
}

/* Turn g from the gradient of `normed` into that of x. */
static void normalise_backward(Work *w, Matrix g, int norm) {
    Matrix unit = w->given[X];
    vec *gain = row(w->given[GAIN], 0), *grad_gain = row(w->grad[GAIN], 0);
    float share = 1.0f / g.columns;
    add_rows(w->grad[BIAS], g);
    for (int r = 0, n = vectors(g); r < TILE; r += 4) {
        vec sums[4] = {0}, along[4] = {0};
        for (int v = 0; v < n; v++) {
            vec sum = {0};
            EACH(i, 4) {
                vec own = row(g, r + i)[v], both = own * row(unit, r + i)[v];
                sum += both, sums[i] += own * gain[v], along[i] += both * gain[v];
            }
            grad_gain[v] += sum;
        }
        EACH(i, 4) {
            float mean = norm == LAYER_NORM ? total(sums[i]) * share : 0;
            float slope = total(along[i]) * share, scale = w->scale[r + i];
            vec *own = row(g, r + i), *at = row(unit, r + i);
            for (int v = 0; v < n; v++) own[v] = (own[v] * gain[v] - mean - slope * at[v]) * scale;
        }
    }
}

static void run(Work *w, const float *const *given, float *out, const float *grad_out,
                float *grad_x, long first, long last, int norm, float eps, int act) {
    Matrix *m = w->given, *g = w->grad, h = w->hidden;
    int two = given[W2] != NULL, d_in = m[X].columns, d_last = two ? w->out.columns : h.columns;
    for (int c = 0; c < d_in; c++) m[GAIN].at[c] = 1;
    for (int i = GAIN; i < ARRAYS; i++) load(m[i], given[i], m[i].rows);
    if (grad_out) load_transposed(w->w1t, given[W1]), load_transposed(w->w2t, given[W2]);
    for (long top = first; top < last; top += TILE) {
        int rows = last - top < TILE ? last - top : TILE;
        Matrix in = read_tile(m[X], given[X] + top * d_in, rows);
        if (norm) normalise(w, in, norm, eps), in = w->normed;
        if (two) product(h, m[B1], in.at, in.stride, 1, m[W1], act == RELU);
        float *to = grad_out ? grad_x + top * d_in : out + top * d_last;
        Matrix result = place(grad_out ? g[X] : two ? w->out : h, to, rows);
        if (grad_out) {
            Matrix gh = read_tile(two ? w->out : w->grad_hidden, grad_out + top * d_last, rows);
            if (two) {
                Matrix go = gh;
                product(gh = w->grad_hidden, w->zero, go.at, go.stride, 1, w->w2t, 0);
                if (act == RELU) activation(RELU, h, &gh); /* a constant makes a leaner copy */
                else activation(act, h, &gh);
                product(g[W2], g[W2], go.at, 1, go.stride, h, 0), add_rows(g[B2], go);
            }
            product(g[W1], g[W1], in.at, 1, in.stride, gh, 0), add_rows(g[B1], gh);
            product(result, w->zero, gh.at, gh.stride, 1, w->w1t, 0);
            if (norm) normalise_backward(w, result, norm);
        } else if (two) {
            if (act != RELU) activation(act, h, NULL);
            product(result, m[B2], h.at, h.stride, 1, m[W2], 0);
        } else {
            product(result, m[B1], in.at, in.stride, 1, m[W1], 0);
        }
        if (result.at != to) store(to, result, rows);
    }
}

typedef struct {
    Work *work;
    float *arena;
    const float *const *given;
    float *out;
    const float *grad_out;
    float *grad_x;
    long size, rows;
    int d_in, d_hidden, d_out, norm, act;
    float eps;
} Job;

static int some_tiles(const void *job, int part, int parts) {
    Job j = *(const Job *)job;
    long tiles = (j.rows + TILE - 1) / TILE;
    long first = tiles * part / parts * TILE, last = tiles * (part + 1) / parts * TILE;
    float *own = memset(j.arena + part * j.size, 0, sizeof(float) * j.size);
    lay_out(j.work + part, own, j.d_in, j.d_hidden, j.d_out, j.grad_out != NULL);
    run(j.work + part, j.given, j.out, j.grad_out, j.grad_x, first, last < j.rows ? last : j.rows,
        j.norm, j.eps, j.act);
    return 0;
}

static int one_run(const float *const *given, float *out, const float *grad_out,
                   float *const *grads, long rows, int d_in, int d_hidden, int d_out, int norm,
                   float eps, int act, int threads) {
    long tiles = (rows + TILE - 1) / TILE;
    int backward = grad_out != NULL, parts = tiles < 4 * threads ? 1 : threads;
    Work work[parts];
    long size = lay_out(work, NULL, d_in, d_hidden, d_out, backward);
    float *arena = allocate(sizeof(float) * size * parts);
    if (!arena) return 1;
    Job job = {work, arena, given, out, grad_out, backward ? grads[X] : NULL,
               size, rows, d_in, d_hidden, d_out, norm, act, eps};
    in_parts(some_tiles, &job, parts);
    for (int i = GAIN; backward && i < ARRAYS; i++) {
        if (!given[i]) continue;
        Matrix sum = work[0].grad[i];
        for (int p = 1; p < parts; p++)
            for (long v = 0; v < (long)sum.rows * sum.stride / W; v++)
                row(sum, 0)[v] += row(work[p].grad[i], 0)[v];
        if (i == W2) store_transposed(grads[i], sum);
        else store(grads[i], sum, sum.rows);
    }
    release(arena);
    return 0;
}

/* Forward when grad_out is NULL, else backward into `grads`. Returns 1 when memory ran out. Every
 * array holds `runs` runs, one after the other. All widths are at least 2, and d_out is 0 without
 * a second layer. */
int dense(const float *const *given, float *out, const float *grad_out, float *const *grads,
          int runs, long rows, int d_in, int d_hidden, int d_out, int norm, float eps, int act,
          int threads) {
    long sizes[ARRAYS] = {rows * d_in, d_in, d_in, d_in * d_hidden,
                          d_hidden, d_hidden * d_out, d_out};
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
