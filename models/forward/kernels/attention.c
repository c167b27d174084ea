/* Causal attention for narrow heads, forward and backward, with rotary positions folded in.
 *
 * torch's CPU kernel multiplies tiles through BLAS, which idles when a head is 2 to 16 wide. Here
 * the lanes of a vector run over positions instead, so any width fills them. `attention.py`
 * compiles this file with the head width as the macro D, and uses torch's kernel if it can't.
 *
 * qkv and its gradient: [batch, pos, 3, head, D]     z and its gradient: [batch, pos, head, D]
 * turn: [pos, D / 2, (cos, sin)] for adjacent pairs, or NULL     lse: [batch, head, pos], base 2
 * Queries are scaled already.
 */
#include "vectors.h"

#define ROW ((D + W - 1) / W) /* vectors that hold one position's D numbers */
#define FAR -1e30f

/* Copy one position's numbers, turned by `sign` times its angles. */
static inline void rotate(float *restrict to, const float *restrict from, const float *turn,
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

static inline void transpose(vec *columns, const float *rows, float scale) {
    EACH(d, D) {
        vec column;
        EACH(l, W) column[l] = rows[l * D + d];
        columns[d] = column * scale;
    }
}

static inline vec dot(const vec *columns, const float *row) {
    vec sum = columns[0] * row[0];
    EACH(d, D - 1) sum += columns[d + 1] * row[d + 1];
    return sum;
}

static void forward_head(const float *qkv, const float *turn, float *z, float *lse, int length,
                         int padded, long heads, vec *scores) {
    float *q = (float *)(scores + padded), *k = q + padded * D, *v = k + padded * D;
    gather(q, qkv, 3 * heads * D, turn, length, padded);
    gather(k, qkv + heads * D, 3 * heads * D, turn, length, padded);
    gather(v, qkv + 2 * heads * D, 3 * heads * D, NULL, length, padded);
    for (int first = 0; first < length; first += W) { /* W queries at a time */
        int end = first + W < length ? first + W : length;
        vec queries[D], out[D], top = splat(FAR), total = splat(0);
        transpose(queries, q + first * D, LOG2E);
        for (int j = 0; j < end; j++) {
            vec s = dot(queries, k + j * D);
            if (j > first) s = choose(positions(first) < j, splat(FAR), s);
            top = choose(s > top, s, top);
            scores[j] = s;
        }
        EACH(d, D) out[d] = splat(0);
        for (int j = 0; j < end; j++) {
            vec p = exp2v(scores[j] - top);
            total += p;
            EACH(d, D) out[d] += p * v[j * D + d];
        }
        vec share = 1 / total, results[D];
        EACH(d, D) results[d] = out[d] * share;
        for (int i = first; i < end; i++) {
            EACH(d, D) z[i * heads * D + d] = results[d][i - first];
            if (lse) lse[i] = top[i - first] + log2f(total[i - first]);
        }
    }
}

static void backward_head(const float *qkv, const float *turn, const float *z, const float *lse,
                          const float *grad_z, float *grad, int length, int padded, long heads,
                          vec *probs) {
    long stride = 3 * heads * D;
    vec *grad_scores = probs + padded, *grad_q = grad_scores + padded;
    float *q = (float *)(grad_q + padded * ROW), *k = q + padded * D, *v = k + padded * D;
    float *g = v + padded * D, *mean = g + padded * D;
    gather(q, qkv, stride, turn, length, padded);
    gather(k, qkv + heads * D, stride, turn, length, padded);
    gather(v, qkv + 2 * heads * D, stride, NULL, length, padded);
    gather(g, grad_z, heads * D, NULL, length, padded);
    memset(grad_q, 0, sizeof(vec) * padded * ROW);
    for (int i = 0; i < length; i++) {
        float sum = 0;
        EACH(d, D) sum += g[i * D + d] * z[i * heads * D + d];
        mean[i] = sum;
    }
    for (int first = 0; first < length; first += W) { /* W keys at a time */
        vec keys[D], values[D], sums[D], grad_k[D], grad_v[D];
        transpose(keys, k + first * D, LOG2E);
        transpose(values, v + first * D, 1);
        for (int i = first; i < length; i++) {
            vec s = dot(keys, q + i * D) - lse[i];
            if (i < first + W) s = choose(positions(first) > i, splat(FAR), s);
            probs[i] = exp2v(s);
        }
        for (int i = first; i < length; i++)
            grad_scores[i] = probs[i] * (dot(values, g + i * D) - mean[i]);
        EACH(d, D) sums[d] = splat(0);
        for (int i = first; i < length; i++) EACH(d, D) sums[d] += probs[i] * g[i * D + d];
        EACH(d, D) grad_v[d] = sums[d], sums[d] = splat(0);
        for (int i = first; i < length; i++) EACH(d, D) sums[d] += grad_scores[i] * q[i * D + d];
        EACH(d, D) grad_k[d] = sums[d];
        for (int r = 0; r < ROW; r++) { /* for the queries' gradient, lanes run over D */
            vec rows[W];
            EACH(l, W) memcpy(&rows[l], k + (first + l) * D + r * W, sizeof(vec));
            for (int i = first; i < length; i++) {
                const float *weights = (const float *)(grad_scores + i);
                vec even = grad_q[i * ROW + r], odd = splat(0);
                EACH(l, W / 2) {
                    even += rows[2 * l] * weights[2 * l];
                    odd += rows[2 * l + 1] * weights[2 * l + 1];
                }
                grad_q[i * ROW + r] = even + odd; /* lanes past D are never read */
            }
        }
        for (int j = first; j < first + W && j < length; j++) {
            float row[D];
            EACH(d, D) row[d] = grad_k[d][j - first];
            rotate(grad + j * stride + heads * D, row, turn, j, -1);
            EACH(d, D) grad[j * stride + 2 * heads * D + d] = grad_v[d][j - first];
        }
    }
    for (int i = 0; i < length; i++)
        rotate(grad + i * stride, (const float *)(grad_q + i * ROW), turn, i, -1);
}

/* Forward when grad_z is NULL, else backward. Returns 1 when memory ran out. Heads are
 * independent, so the number of threads changes no bit. */
int attention(const float *qkv, const float *turn, float *z, float *lse, const float *grad_z,
           float *grad, long batch, long length, long heads, int threads) {
    int padded = (length + W - 1) / W * W, failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        vec *scratch = aligned_alloc(sizeof(vec), sizeof(vec) * padded * (3 + 5 * ROW));
        unsigned mode = flush_denormals();
        failed = !scratch;
#pragma omp for schedule(static)
        for (long index = 0; index < batch * heads; index++) {
            long row = index / heads * length * heads * D, head = index % heads * D;
            float *logs = lse ? lse + index * length : NULL;
            if (scratch && grad_z)
                backward_head(qkv + 3 * row + head, turn, z + row + head, logs, grad_z + row + head,
                              grad + 3 * row + head, length, padded, heads, scratch);
            else if (scratch)
                forward_head(qkv + 3 * row + head, turn, z + row + head, logs, length, padded,
                             heads, scratch);
        }
        restore_mode(mode);
        free(scratch);
    }
    return failed;
}
