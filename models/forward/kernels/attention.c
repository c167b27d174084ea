/* Causal attention for narrow heads, forward and backward, with rotary positions folded in.
 *
 * torch's CPU kernel multiplies tiles through BLAS, which idles when a head is 2 to 16 wide. Here
 * the lanes of a vector run over positions instead, so any width fills them. `attention.py`
 * compiles this file with the head width as the macro D, and uses torch's kernel if it can't.
 *
 * qkv and its gradient: [batch, pos, 3, head, D]     z and its gradient: [batch, pos, head, D]
 * turn: [pos, D / 2, (cos, sin)] for adjacent pairs, or NULL
 * softmax: [batch, head, pos, (largest score, 1 / sum of exp(score - largest))], or NULL
 * wanted: [batch, pos], or NULL for all; a block of queries with none that is wanted gets z = 0
 * Queries are scaled already.
 */
#include "vectors.h"
#include "threads.h"

#define BLOCK 16              /* positions that lie side by side in lanes */
#define V (BLOCK / W)         /* vectors that hold them */
#define TALL (8 / V)          /* rows of a product at a time: eight sums hide the latency */
#define ROW ((D + W - 1) / W) /* vectors that hold one position's D numbers */
#define NARROW (D <= 4 && D < W)
#define FAR -1e30f

typedef vec Lanes[V];

/* Copy one position's numbers, turned by `sign` times its angles. */
INLINE void rotate(float *restrict to, const float *restrict from, const float *restrict turn,
                   long pos, float sign) {
    if (!turn) {
        memcpy(to, from, sizeof(float) * D);
        return;
    }
    turn += pos * D;
    EACH(d, D / 2) {
        float c = turn[2 * d], s = sign * turn[2 * d + 1];
        to[2 * d] = from[2 * d] * c - from[2 * d + 1] * s;
        to[2 * d + 1] = from[2 * d + 1] * c + from[2 * d] * s;
    }
}

/* One head's rows, contiguous and followed by zeros up to `padded` positions. */
static inline void gather(float *to, const float *from, long stride, const float *turn, int length,
                          int padded) {
    for (int i = 0; i < length; i++) rotate(to + i * D, from + i * stride, turn, i, 1);
    memset(to + length * D, 0, sizeof(float) * D * (padded - length));
}

static inline void transpose(Lanes *restrict columns, const float *restrict rows) {
    for (int l = 0; l < BLOCK; l++) EACH(d, D) ((float *)columns[d])[l] = rows[l * D + d];
}

/* Write the first `count` lanes to rows that are `stride` apart, and turn them back. */
static inline void scatter(float *to, long stride, const Lanes *columns, const float *turn,
                           int first, int count) {
    float rows[BLOCK * D];
    for (int l = 0; l < BLOCK; l++) EACH(d, D) rows[l * D + d] = ((const float *)columns[d])[l];
    for (int l = 0; l < count; l++)
        rotate(to + (first + l) * stride, rows + l * D, turn, first + l, -1);
}

/* The dot products of TALL rows with each lane of `columns`. */
INLINE void dots(vec sums[8][4], const float *rows, const Lanes *columns) {
    EACH(r, TALL) EACH(v, V) sums[r][v] = rows[r * D] * columns[0][v];
    multiply(TALL, V, sums, rows + 1, D, 1, (const float *)columns[1], BLOCK, D - 1);
}

/* columns[d] += the sum over `count` rows of weights[i] * rows[i][d]. */
INLINE void add_weighted(Lanes *columns, const Lanes *weights, const float *rows, int count) {
    EACH(part, (D + TALL - 1) / TALL) {
        int d = part * TALL, tall = D - d < TALL ? D - d : TALL;
        vec sums[8][4];
        EACH(r, tall) EACH(v, V) sums[r][v] = columns[d + r][v];
        multiply(tall, V, sums, rows + d, 1, D, (const float *)weights, BLOCK, count);
        EACH(r, tall) EACH(v, V) columns[d + r][v] = sums[r][v];
    }
}

static void forward_head(const float *qkv, const float *turn, const char *wanted, float *z,
                         float *softmax, int length, int padded, long heads, Lanes *scores) {
    float *q = (float *)(scores + padded), *k = q + padded * D, *values = k + padded * D;
    gather(q, qkv, 3 * heads * D, turn, length, padded);
    gather(k, qkv + heads * D, 3 * heads * D, turn, length, padded);
    gather(values, qkv + 2 * heads * D, 3 * heads * D, NULL, length, padded);
    for (int first = 0; first < length; first += BLOCK) { /* lanes run over queries */
        int end = first + BLOCK < length ? first + BLOCK : length;
        if (wanted && !memchr(wanted + first, 1, end - first)) {
            for (int i = first; i < end; i++) memset(z + i * heads * D, 0, sizeof(float) * D);
            continue;
        }
        _Alignas(64) Lanes queries[D], out[D], kept[2];
        Lanes top, sum;
        transpose(queries, q + first * D);
        EACH(v, V) top[v] = splat(FAR), sum[v] = splat(0);
        for (int j = 0; j < end; j += TALL) {
            vec s[8][4];
            dots(s, k + j * D, queries);
            if (j >= first)
                EACH(r, TALL) EACH(v, V)
                    s[r][v] = choose(positions(v * W - r) < j - first, splat(FAR), s[r][v]);
            EACH(v, V) {
                vec largest = s[0][v];
                EACH(r, TALL - 1) largest = larger(s[r + 1][v], largest);
                top[v] = larger(largest, top[v]);
                EACH(r, TALL) scores[j + r][v] = s[r][v];
            }
        }
        for (int j = 0; j < end; j += 4 / V) {
            vec p[4];
            EACH(n, 4) p[n] = scores[j + n / V][n % V] - top[n % V];
            exponentiate(4, p);
            EACH(n, 4) sum[n % V] += scores[j + n / V][n % V] = p[n];
        }
        EACH(d, D) EACH(v, V) out[d][v] = splat(0);
        add_weighted(out, scores, values, end);
        EACH(v, V) kept[0][v] = top[v], kept[1][v] = 1 / sum[v];
        EACH(d, D) EACH(v, V) out[d][v] *= kept[1][v];
        scatter(z, heads * D, out, NULL, first, end - first);
        for (int i = first; softmax && i < end; i++)
            EACH(n, 2) softmax[2 * i + n] = ((const float *)kept[n])[i - first];
    }
}

/* Add what a block of keys gives to the gradients of `count` queries. Each query has ROW vectors
 * whose lanes run over D. A NARROW head would leave most of those empty, so there a query has D
 * vectors, whose lanes are summed in the end. */
INLINE void add_to_queries(vec *grad_q, const Lanes *grad_scores, const float *k, const Lanes *keys,
                           int count) {
    for (int i = 0; NARROW && i < count; i++)
        EACH(d, D) {
            vec sum = grad_q[i * D + d];
            EACH(v, V) sum += grad_scores[i][v] * keys[d][v];
            grad_q[i * D + d] = sum;
        }
    enum { WIDE = ROW % 2 ? 1 : 2, ROWS = 8 / WIDE };
    for (int i = 0; !NARROW && i < count; i += ROWS)
        for (int part = 0; part < ROW; part += WIDE) {
            vec sums[8][4], *to = grad_q + i * ROW + part;
            EACH(r, ROWS) EACH(v, WIDE) sums[r][v] = to[r * ROW + v];
            const float *weights = (const float *)grad_scores[i];
            multiply(ROWS, WIDE, sums, weights, BLOCK, 1, k + part * W, D, BLOCK);
            EACH(r, ROWS) EACH(v, WIDE) to[r * ROW + v] = sums[r][v]; /* lanes past D are unused */
        }
}

static void backward_head(const float *qkv, const float *turn, const float *z, const float *softmax,
                          const float *grad_z, float *grad, int length, int padded, long heads,
                          vec *grad_q) {
    enum { PER_QUERY = NARROW ? D : ROW, QUERIES = 64 /* at a time, to stay in the cache */ };
    long stride = 3 * heads * D;
    float *q = (float *)(grad_q + padded * PER_QUERY), *k = q + padded * D, *v = k + padded * D;
    float *g = v + padded * D, *mean = g + padded * D, *top = mean + padded;
    gather(q, qkv, stride, turn, length, padded);
    gather(k, qkv + heads * D, stride, turn, length, padded);
    gather(v, qkv + 2 * heads * D, stride, NULL, length, padded);
    gather(g, grad_z, heads * D, NULL, length, padded);
    memset(grad_q, 0, sizeof(vec) * padded * PER_QUERY);
    for (int i = 0; i < length; i++) { /* dividing g by softmax's sum saves dividing each power */
        float sum = 0, share = softmax[2 * i + 1];
        EACH(d, D) g[i * D + d] *= share;
        EACH(d, D) sum += g[i * D + d] * z[i * heads * D + d];
        mean[i] = sum, top[i] = softmax[2 * i];
    }
    for (int i = length; i < padded; i++) mean[i] = top[i] = 0;
    for (int first = 0; first < length; first += BLOCK) { /* lanes run over keys */
        _Alignas(64) Lanes keys[D], values[D], grad_k[D], grad_v[D];
        _Alignas(64) Lanes powers[QUERIES], grad_scores[QUERIES];
        transpose(keys, k + first * D);
        transpose(values, v + first * D);
        EACH(d, D) EACH(n, V) grad_k[d][n] = grad_v[d][n] = splat(0);
        for (int start = first; start < length; start += QUERIES) {
            int count = length - start < QUERIES ? length - start : QUERIES;
            for (int i = 0; i < (count + 7) / 8 * 8; i += TALL) {
                vec s[8][4];
                dots(s, q + (start + i) * D, keys);
                if (start + i < first + BLOCK)
                    EACH(r, TALL) EACH(n, V)
                        s[r][n] = choose(positions(n * W - r) > i, splat(FAR), s[r][n]);
                EACH(r, TALL) EACH(n, V) powers[i + r][n] = s[r][n];
                dots(s, g + (start + i) * D, values);
                EACH(r, TALL) EACH(n, V) grad_scores[i + r][n] = s[r][n];
            }
            for (int i = 0; i < count; i += 4 / V) {
                vec p[4];
                EACH(n, 4) p[n] = powers[i + n / V][n % V] - top[start + i + n / V];
                exponentiate(4, p);
                EACH(n, 4) {
                    int r = i + n / V;
                    powers[r][n % V] = p[n];
                    grad_scores[r][n % V] = p[n] * (grad_scores[r][n % V] - mean[start + r]);
                }
            }
            add_weighted(grad_v, powers, g + start * D, count);
            add_weighted(grad_k, grad_scores, q + start * D, count);
            add_to_queries(grad_q + start * PER_QUERY, grad_scores, k + first * D, keys, count);
        }
        int count = length - first < BLOCK ? length - first : BLOCK;
        scatter(grad + heads * D, stride, grad_k, turn, first, count);
        scatter(grad + 2 * heads * D, stride, grad_v, NULL, first, count);
    }
    for (int i = 0; i < length; i++) {
        float row[D];
        EACH(d, D) row[d] = NARROW ? total(grad_q[i * D + d]) : ((float *)(grad_q + i * ROW))[d];
        rotate(grad + i * stride, row, turn, i, -1);
    }
}

typedef struct {
    const float *qkv, *turn;
    const char *wanted;
    float *z, *softmax;
    const float *grad_z;
    float *grad;
    long batch, length, heads;
} Job;

static int some_heads(const void *job, int part, int parts) {
    Job j = *(const Job *)job;
    int padded = (j.length + BLOCK - 1) / BLOCK * BLOCK;
    void *scratch = allocate(sizeof(float) * padded * (4 * BLOCK + 4 * D + 2));
    if (!scratch) return 1;
    long count = j.batch * j.heads;
    for (long index = count * part / parts; index < count * (part + 1) / parts; index++) {
        long row = index / j.heads * j.length * j.heads * D, head = index % j.heads * D;
        const float *qkv = j.qkv + 3 * row + head;
        float *z = j.z + row + head, *kept = j.softmax ? j.softmax + 2 * index * j.length : NULL;
        const char *wanted = j.wanted ? j.wanted + index / j.heads * j.length : NULL;
        if (j.grad_z)
            backward_head(qkv, j.turn, z, kept, j.grad_z + row + head, j.grad + 3 * row + head,
                          j.length, padded, j.heads, scratch);
        else
            forward_head(qkv, j.turn, wanted, z, kept, j.length, padded, j.heads, scratch);
    }
    release(scratch);
    return 0;
}

/* Forward when grad_z is NULL, else backward. Returns 1 when memory ran out. Heads are
 * independent, so the number of threads changes no bit. */
int attention(const float *qkv, const float *turn, const char *wanted, float *z, float *softmax,
              const float *grad_z, float *grad, long batch, long length, long heads, int threads) {
    Job job = {qkv, turn, wanted, z, softmax, grad_z, grad, batch, length, heads};
    return in_parts(some_heads, &job, threads);
}
