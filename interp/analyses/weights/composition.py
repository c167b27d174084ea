"""How much of what one head writes another head reads (Elhage et al. 2021)."""

from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge, Le
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.weights.linear import centres, folded, unedited
from mixlens.interp.inputs.options import Seed
from mixlens.interp.inputs.parts import heads
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Source, lift
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats.bootstrap import LEVEL, Estimate
from mixlens.seeds import stream
from mixlens.tasks.task import require_size

KINDS = ("Q", "K", "V")


@analysis()
def composition_scores(
    model: Source,
    *,
    fold_norms: bool = True,
    draws: Annotated[int, Ge(40), Le(10**5)] = 1000,
    seed: Seed = 0,
) -> xr.Dataset:
    """The Q-, K- and V-composition of each head with each head of a later layer.

    A score is ‖A·B‖ / (‖A‖·‖B‖) in the Frobenius norm, where A is the earlier head's OV matrix, and
    B the later head's QK matrix, its transpose, or its OV matrix. It leaves out biases, paths
    through MLPs, and rotary positions, which amounts to a query and a key at the same position.

    Args:
        model: a `HookedTransformer` without edits or hooks, or a `Series` or a `Sweep` of them.
        fold_norms: fold each norm's gain and centring into the matrices, as the model applies them.
            Without it the scores are those of TransformerLens's `all_composition_scores`.
        draws: how many random rotations make the baseline.
        seed: seeds those rotations.

    Returns:
        `score[kind, writer, reader]`, which is NaN unless the reader comes later, and for a head
        whose matrix is 0. `baseline` is the mean score of random matrices with the same singular
        values, about 1 / √d_model, and 95% of their scores lie from `baseline_low` to
        `baseline_high`. So 1 pair in 40 is above that range by chance.

    Example:
        >>> scores = ml.composition_scores(ml.circuits.induction_model())
        >>> pair = scores.sel(writer="0.0", reader="1.0")
        >>> (pair["score"] > pair["baseline_high"]).values.tolist()  # Q, K, V
        [False, True, False]
    """
    return lift(model, lambda _: partial(_scores, fold_norms, draws, seed))


@torch.no_grad()
def _scores(fold_norms: bool, draws: int, seed: int, predictor: Any) -> xr.Dataset:
    model = unedited(predictor, "composition scores")
    cfg, names = model.cfg, list(map(str, heads(model.cfg)))
    if cfg.n_layers < 2:
        raise MixlensError("composition needs heads in two layers, and this model has one layer")
    require_size("the baseline's draws", draws * max(cfg.d_head**2, len(names) * cfg.n_heads))
    written, read = zip(*(_factors(block, fold_norms) for block in model.blocks), strict=True)
    # Centring removes one direction of the residual stream.
    width = cfg.d_model - (fold_norms and centres(model.blocks[0].ln1))
    rank, rng = min(width, cfg.d_head), stream(seed, "composition")
    gaussians = (torch.from_numpy(rng.standard_normal((width, rank))) for _ in range(draws))
    # The squared cosines between two random sets of orthonormal vectors.
    cosines = torch.stack([torch.linalg.qr(g).Q[:rank].square() for g in gaussians])

    def spectrum(matrices: Tensor) -> Tensor:
        squares: Tensor = torch.linalg.svdvals(matrices.nan_to_num())[..., :rank].square()
        return squares

    spectra = [spectrum(matrices) for matrices in written]
    n, tails = cfg.n_heads, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    values = np.full((4, len(KINDS), len(names) - n, len(names) - n), np.nan)
    for layer in range(1, cfg.n_layers):
        writers, own = torch.cat(written[:layer]), torch.cat(spectra[:layer])
        for kind, readers in enumerate(read[layer]):
            scores = torch.einsum("wed,rfd->wref", writers, readers).norm(dim=(2, 3)).numpy()
            chance = (own @ (cosines @ spectrum(readers).T)).sqrt().numpy()
            block = np.stack([scores, chance.mean(axis=0), *np.quantile(chance, tails, axis=0)])
            into = values[:, kind, : layer * n, (layer - 1) * n : layer * n]
            into[:] = np.where(np.isnan(scores), np.nan, block)
    dims = ["kind", "writer", "reader"]
    variables = {"score": (dims, values[0])} | Estimate(*values[1:]).variables("baseline", dims)
    coords = {"kind": list(KINDS), "writer": names[:-n], "reader": names[n:]}
    return make_result("composition_scores", variables, coords)


def _factors(block: Any, fold_norms: bool) -> tuple[Tensor, list[Tensor]]:
    """The directions in which a layer's heads write, and those that their Q, K and V read."""
    q, k, v, o = (getattr(block.attn, f"W_{letter}").cpu().double() for letter in "QKVO")
    if fold_norms:
        q, k, v = (folded(block.ln1, weight)[0] for weight in (q, k, v))
        o = o - o.mean(dim=2, keepdim=True) if centres(block.ln1) else o
    return _reduced(v, o), [_reduced(k, q.mT), _reduced(q, k.mT), _reduced(o.mT, v.mT)]


def _reduced(
    left: Float[Tensor, "head d_model d_head"], right: Float[Tensor, "head d_head d_model"]
) -> Float[Tensor, "head rank d_model"]:
    """`left @ right` scaled to norm 1, without its left singular vectors, which change no score."""
    product: Tensor = torch.linalg.qr(left).R @ right
    return product / torch.linalg.matrix_norm(product, keepdim=True)  # type: ignore[no-any-return]
