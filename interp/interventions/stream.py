"""The residual stream: its depths, which are named by the part that wrote last, and its subspaces."""

import re
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError, first_line
from mixlens.interp.inputs.parts import heads, mlps
from mixlens.interp.interventions.values import as_tuples
from mixlens.models.forward.backend import Backend, Site, ends_with_heads

Vectors = Tensor | np.ndarray | xr.DataArray | tuple[Any, ...] | list[Any]
Basis = Float[Tensor, "d_model rank"]
"""Orthonormal columns, on the CPU."""

EMBED = "embed"
_DEPTH = re.compile(r"embed|(?P<heads>\d+)\.\*|mlp(?P<mlp>\d+)")
# Vectors that are dependent but for float32's rounding, as task vectors are, count as dependent.
_RANK_TOLERANCE = 1e-5
_SHRINKAGE = 1e-2


def require_depth(after: object) -> re.Match[str]:
    if not isinstance(after, str) or not (match := _DEPTH.fullmatch(after)):
        raise MixlensError(
            f'{after!r:.60} names no depth of the residual stream: write "embed", "1.*" for the '
            'stream after all heads of layer 1, or "mlp1" for that after its MLP'
        )
    return match


def site_after(after: str, cfg: Any) -> Site:
    """Where the stream is just after the embedding, all heads of a layer, or an MLP."""
    match = require_depth(after)
    if after == EMBED:
        return Site("resid_pre", 0)
    layer = int(match["heads"] or match["mlp"])
    if layer >= cfg.n_layers or (match["mlp"] and ends_with_heads(cfg, layer)):
        raise MixlensError(f"this model has no {after}: choose from {', '.join(_names(cfg))}")
    if match["heads"] and not ends_with_heads(cfg, layer):
        if cfg.parallel_attn_mlp:
            raise MixlensError(f'this model\'s heads write beside its MLPs: name "mlp{layer}"')
        return Site("resid_mid", layer)
    return Site("resid_post", layer) if layer == cfg.n_layers - 1 else Site("resid_pre", layer + 1)


def _names(cfg: Any) -> list[str]:
    names = [EMBED]
    for layer in range(cfg.n_layers):
        if ends_with_heads(cfg, layer) or not cfg.parallel_attn_mlp:
            names.append(f"{layer}.*")
        if not ends_with_heads(cfg, layer):
            names.append(f"mlp{layer}")
    return names


def depths(backend: Backend) -> dict[str, Site]:
    """Each depth at which this model's stream can be read and edited, from "embed" on."""
    sites = {name: site_after(name, backend.cfg) for name in _names(backend.cfg)}
    backend.require(sites[EMBED])
    return {name: site for name, site in sites.items() if not backend.lacks(site)}


def sources_of(site: Site, cfg: Any) -> set[Site]:
    """Where the embedding and the parts write that make up the stream at `site`."""
    with_heads = site.layer + (site.kind != "resid_pre")
    with_mlp = site.layer + (site.kind == "resid_post")
    earlier = [part for part in heads(cfg) if part.layer < with_heads]
    earlier += [part for part in mlps(cfg) if part.layer < with_mlp]
    return {Site("resid_pre", 0), *(part.site for part in earlier)}


def frozen_vectors(name: str, vectors: Any) -> tuple[tuple[float, ...], ...]:
    """A copy that can be hashed, with one vector in each row."""
    if isinstance(vectors, xr.DataArray):
        vectors = vectors.transpose(..., "d_model") if "d_model" in vectors.dims else vectors
        vectors = vectors.values
    try:
        array = np.array(as_tuples(vectors), dtype=float)
    except (TypeError, ValueError) as error:
        raise MixlensError(f"{name} must be an array of numbers: {first_line(error)}") from None
    if not array.ndim or not array.size or not np.isfinite(array).all():
        raise MixlensError(f"{name} must hold d_model finite numbers for each vector")
    return tuple(map(tuple, array.reshape(-1, array.shape[-1]).tolist()))


def orthonormal(rows: Any) -> Basis:
    """A basis of what some vectors span."""
    _, sizes, directions = np.linalg.svd(np.array(rows), full_matrices=False)
    return torch.from_numpy(directions[sizes > _RANK_TOLERANCE * sizes[0]]).T


def probe_directions(
    features: Float[Tensor, "point d_model"], values: Float[Tensor, "point value"]
) -> Float[Tensor, "value d_model"]:
    """Ridge regression in float64, with a penalty of 1% of the stream's mean variance.

    Standardised features, or a weaker penalty, would give the largest weights to the coordinates
    that hardly vary. Such directions predict well, and swapping them changes nothing.
    """
    x, y = (each.double() - each.double().mean(dim=0) for each in (features, values))
    gram = x.T @ x
    penalty = (_SHRINKAGE * gram.diagonal().mean()).clamp(min=1e-30)
    directions: Tensor = torch.linalg.solve(gram + penalty * torch.eye(len(gram)), x.T @ y).T
    return directions


def frozen_subspace(name: str, vectors: Any) -> tuple[tuple[float, ...], ...]:
    """As `[d_model, vector]`. A plain array may also be the other way round, which `span` finds."""
    if isinstance(vectors, xr.DataArray) and "d_model" in vectors.dims:
        others = [dim for dim in vectors.dims if dim != "d_model" and vectors.sizes[dim] > 1]
        if len(others) > 1:
            raise MixlensError(
                f"{name} has vectors along {' and '.join(map(str, others))}: select one subspace, "
                f"as with .isel({others[0]}=-1)"
            )
        for dim in [*others, "d_model"]:  # a sweep pads its smaller bases with NaN
            vectors = vectors.dropna(dim, how="all")
        rows = tuple(zip(*frozen_vectors(name, vectors), strict=True))
    else:
        rows = frozen_vectors(name, vectors)
    if not any(map(any, rows)):
        raise MixlensError(f"{name} is all zeros: give at least one direction")
    return rows


def span(name: str, subspace: Any, d_model: int) -> Basis:
    """A basis of what `frozen_subspace` returned, in a model of this width."""
    array = np.array(subspace)
    if d_model not in array.shape:
        raise MixlensError(
            f"{name} has the shape {list(array.shape)}, but the model's d_model is {d_model}: give "
            "vectors of the residual stream as [d_model, rank]"
        )
    return orthonormal(array.T if len(array) == d_model else array).float()
