"""The blend of fixed distributions that is nearest in KL to another, for many problems at once."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.bars import track
from mixlens.interp.bootstrap import Array

GAP = 2e-4
"""A distance is at most this many nats above the true minimum."""
_MOST_STEPS = 200
_CHUNK_ELEMENTS = 2**18
# Each step aims at this share of the last duality gap, and goes this far towards the boundary.
_SHRINK, _REACH = 0.1, 0.99


def nearest_reweighting(
    p: Float[Tensor, "problem token"], q: Float[Tensor, "problem component token"]
) -> Float[Tensor, "problem"]:
    """min over the simplex of KL(p ‖ Σᵢ wᵢ qᵢ). All probabilities must be above 0."""
    size = max(1, _CHUNK_ELEMENTS // q[0].numel())
    chunks = track(list(zip(p.split(size), q.split(size), strict=True)), "reweighting")
    solved = [_interior_point(a.double().numpy(), b.double().numpy()) for a, b in chunks]
    return torch.from_numpy(np.concatenate(solved))


def _interior_point(p: Array, q: Array) -> Array:
    """A primal-dual method, which takes about ten steps however many components there are.

    It minimises Σw − p·log(Σᵢ wᵢ qᵢ) over w ≥ 0, whose minimum has Σw = 1. `slack` holds the
    multipliers of those bounds.
    """
    distance, left = np.full(len(p), np.inf), np.arange(len(p))
    weights, slack = np.full(q.shape[:2], 1 / q.shape[1]), np.ones(q.shape[:2])
    for _ in range(_MOST_STEPS):
        blend, total = (weights[:, None] @ q)[:, 0], weights.sum(axis=1, keepdims=True)
        gain = (q @ (p / blend)[..., None])[..., 0]
        distance[left] = kl = (p * np.log(p * total / blend)).sum(axis=1)
        # The minimum is at least 0, and no more than log(max gain) below the present value.
        unsettled = np.minimum(np.log(gain.max(axis=1) * total[:, 0]), kl) > GAP
        if not unsettled.any():
            break
        if not unsettled.all():
            arrays = left, p, q, weights, slack, blend, gain
            left, p, q, weights, slack, blend, gain = (array[unsettled] for array in arrays)
        barrier = _SHRINK * (weights * slack).mean(axis=1, keepdims=True) / weights
        step = _newton_step(q, p / blend**2, weights / slack, gain - 1 + barrier)
        slack_step = barrier - slack - slack / weights * step
        fall = np.minimum(step / weights, slack_step / slack).min(axis=1, keepdims=True)
        length = _REACH / np.maximum(_REACH, -fall)
        weights, slack = weights + length * step, slack + length * slack_step
    return distance.clip(min=0)


def _newton_step(q: Array, curvature: Array, room: Array, pull: Array) -> Array:
    """Solve (q diag(curvature) qᵀ + diag(1 / room)) x = pull, over components or tokens if fewer."""
    _, n, k = q.shape
    if n <= k:
        hessian = (q * curvature[:, None]) @ q.swapaxes(1, 2) + np.eye(n) / room[:, None]
        return np.asarray(np.linalg.solve(hessian, pull[..., None])[..., 0], dtype=np.float64)
    scaled = q * room[..., None]  # Woodbury's identity
    inner = scaled.swapaxes(1, 2) @ q + np.eye(k) / curvature[:, None]
    step: Array = (
        room * pull
        - (scaled @ np.linalg.solve(inner, scaled.swapaxes(1, 2) @ pull[..., None]))[..., 0]
    )
    return step
