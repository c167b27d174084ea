"""Least squares with weights that are non-negative and sum to 1, from inner products alone."""

import numpy as np
import scipy.optimize
from scipy.sparse.csgraph import connected_components

from mixlens.interp.stats.bootstrap import Array

# A blend of mechanisms counts as equal to another when their squared distance is below this share
# of a typical mechanism's squared distance from the uniform distribution.
_SAME = 1e-4
_PIVOTS, _FEWEST_TO_PIVOT = 8, 8
# Pivoting accepts a weight of 0 only if the error's slope there is clearly above rounding.
_TIE = 1e-13


def nearest_blend(gram: Array, cross: Array, norm: Array) -> tuple[Array, Array]:
    """The w on the simplex that minimises ‖Σᵢ wᵢ xᵢ − y‖², and that minimum, for many problems.

    Args:
        gram: xᵢ·xⱼ, `[problem, i, j]`.
        cross: xᵢ·y, `[problem, i]`.
        norm: y·y, `[problem]`.
    """
    # With D the Gram matrix of the xᵢ − y, the minimiser of uᵀDu + (1 − Σu)² over u ≥ 0 is a
    # multiple of w. So one non-negative least squares problem solves it exactly.
    distances = gram - cross[:, :, None] - cross[:, None, :] + norm[:, None, None]
    scale = np.einsum("pii->p", distances)[:, None, None].clip(min=1e-300)
    ridge = 1e-11 * np.eye(gram.shape[-1])  # splits the weight evenly between equal mechanisms
    weights = _nonnegative_minima(distances / scale + 1 + ridge)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights, np.einsum("pi,pij,pj->p", weights, distances, weights).clip(min=0)


def _nonnegative_minima(matrices: Array) -> Array:
    """The u ≥ 0 that minimises uᵀAu − 2Σu, for each positive definite A.

    All problems take a few steps of block pivoting together: solve for the entries that are free,
    fix at 0 those that come out negative, and free those that would lower the error by rising.
    That can cycle, so the problems that remain are solved one by one.
    """
    minima, left = np.zeros(matrices.shape[:2]), np.arange(len(matrices))
    free, identity = np.ones(minima.shape, dtype=bool), np.eye(matrices.shape[-1])
    for _ in range(_PIVOTS):
        if len(left) < _FEWEST_TO_PIVOT:
            break
        unsolved = matrices[left]
        reduced = np.where(free[:, :, None] & free[:, None, :], unsolved, identity)
        minima[left] = u = np.linalg.solve(reduced, free[..., None].astype(float))[..., 0]
        right = np.where(free, u >= 0, np.einsum("pij,pj->pi", unsolved, u) > 1 + _TIE)
        again = ~right.all(axis=1)
        left, free = left[again], (free == right)[again]
    roots = np.linalg.cholesky(matrices[left])
    sides = np.linalg.solve(roots, np.ones((len(left), len(identity), 1)))[..., 0]
    for index, root, side in zip(left, roots, sides, strict=True):
        minima[index] = scipy.optimize.nnls(root.T, side, maxiter=1000)[0]
    return minima


def confounded(gram: Array) -> list[list[int]]:
    """Groups of vectors among which weight can move without changing the blend."""
    n = len(gram)
    centring = np.eye(n) - 1 / n
    scale = max(float(np.trace(gram)) / n, 1e-300)
    # Adding the constant direction keeps it out of the null space: weights must sum to 1.
    values, vectors = np.linalg.eigh(centring @ gram @ centring / scale + 1)
    null = vectors[:, values < _SAME]
    _, group = connected_components(abs(null @ null.T) > 0.01, directed=False)
    groups = [np.flatnonzero(group == label).tolist() for label in np.unique(group)]
    return [members for members in groups if len(members) > 1]
