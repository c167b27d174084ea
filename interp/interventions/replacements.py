"""What replaces a knocked-out activation: noise, zero, a mean, or another sequence's."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.parts import Part
from mixlens.interp.inputs.positions import Positions, select_in
from mixlens.interp.predictors.calling import Caller, Chunk
from mixlens.models.forward.sites import Edits, Site
from mixlens.seeds import stream
from mixlens.tasks.task import Batch

Ablation = Literal["noise", "zero", "mean", "resample", "counterfactual"]
UnpairedAblation = Literal["noise", "zero", "mean", "resample"]
"""For analyses that draw prompts of their own, which have no counterfactuals."""
RANDOM = ("noise", "resample")
FEW_SEQUENCES = 8

Values = Callable[[Site], Float[Tensor, "#batch pos *width"]]
"""The replacement at each site, for one chunk and one draw."""


class Replacements:
    """One kind of ablation for one model, with its means and donors frozen."""

    def __init__(
        self,
        caller: Caller,
        ablation: str,
        reference: Batch | None,
        sites: Iterable[Site],
        seed: int = 0,
    ) -> None:
        if reference is None and ablation not in ("noise", "zero"):
            raise MixlensError(f"{ablation} ablation needs reference data to take its values from")
        self._caller, self._cfg, self._sites = caller, caller.transformer.cfg, sorted(set(sites))
        self.ablation, self._seed = ablation, seed
        if reference is not None:
            self._reference, self._lengths = reference, reference.mask.sum(dim=1)
        self._means = self._position_means() if ablation == "mean" else {}

    def warnings(self) -> list[str]:
        if self.ablation not in ("mean", "resample"):
            return []
        counts = self._reference.mask.sum(dim=0)
        if counts[0] < FEW_SEQUENCES:
            return [
                f"the reference has only {int(counts[0])} sequences, so replacements are close "
                "to the original outputs and effects come out too small: give a larger reference"
            ]
        if counts[counts < FEW_SEQUENCES].sum() > 0.1 * counts.sum():
            return [
                f"late positions occur in under {FEW_SEQUENCES} sequences of the reference, so effects "
                "there come out too small: give a reference with more long sequences"
            ]
        return []

    def values(self, chunk: Chunk, draw: int = 0) -> Values:
        """Each site's replacement is made when it is first asked for, and then kept."""
        length = chunk.tokens.shape[1]
        if self.ablation == "zero":
            return lambda site: torch.zeros(1, length, *self._width(site))
        if self.ablation == "noise":
            return cache(partial(self._noise, chunk.rows.tolist(), length, draw))
        if self.ablation == "mean":
            # A task's sample may miss its few longest lengths, which get the last mean.
            task, longest = self._reference.task, int(self._lengths.max())
            if length > longest and (task is None or not length <= task.length <= 1.1 * longest):
                raise MixlensError(
                    f"a prompt has {length} tokens, but the reference's longest has {longest}, so "
                    "later positions have no mean: give a reference with longer sequences"
                )
            places = torch.arange(length).clamp(max=longest - 1)
            return cache(lambda site: self._means[site][None, places])
        donors = self._donors(chunk, draw) if self.ablation == "resample" else self._paired(chunk)
        return self._of_donors(donors, length).__getitem__

    def _width(self, site: Site) -> tuple[int, ...]:
        return (self._cfg.n_heads, self._cfg.d_head) if site.kind == "z" else (self._cfg.d_model,)

    def _noise(self, rows: list[int], length: int, draw: int, site: Site) -> Tensor:
        # A stream for each sequence, read in order of position: no batching can change it.
        noise = np.empty((len(rows), length, *self._width(site)), dtype=np.float32)
        for row, into in zip(rows, noise, strict=True):
            rng = stream(self._seed, f"noise {site.kind}", draw, site.layer, row)
            rng.standard_normal(dtype=np.float32, out=into)
        return torch.from_numpy(noise)

    def _position_means(self) -> dict[Site, Tensor]:
        counts = self._reference.mask.sum(dim=0).clamp(min=1)
        sums = {s: torch.zeros(len(counts), *self._width(s)).double() for s in self._sites}
        for chunk, trace in self._caller.activations(self._reference, self._sites):
            for site, values in trace.items():
                real = _expand(chunk.mask, values)
                sums[site][: values.shape[1]] += values.cpu().where(real, 0).double().sum(dim=0)
        return {site: total / _expand(counts, total) for site, total in sums.items()}

    def _donors(self, chunk: Chunk, draw: int) -> Int[Tensor, "batch"]:
        """For each row another sequence, and one that is at least as long if there is any."""
        lengths, donors = self._lengths.numpy(), []
        order = np.argsort(-lengths, kind="stable")
        enough = np.searchsorted(-lengths[order], -chunk.lengths.numpy(), side="right")
        for row, count in zip(chunk.rows.tolist(), enough, strict=True):
            rng, alone = stream(self._seed, "donor", draw, row), count == 1 and order[0] == row
            candidates = order[: max(1, count + alone)]
            while (donor := candidates[rng.integers(len(candidates))]) == row and len(order) > 1:
                candidates = order[: max(2, len(candidates))]
            donors.append(int(donor))
        return torch.tensor(donors)

    def _paired(self, chunk: Chunk) -> Int[Tensor, "batch"]:
        too_few = chunk.rows.max() >= len(self._lengths)
        if too_few or not torch.equal(self._lengths[chunk.rows], chunk.lengths):
            raise MixlensError("each prompt needs one counterfactual, of the prompt's own length")
        return chunk.rows

    def _of_donors(self, donors: Int[Tensor, "batch"], length: int) -> dict[Site, Tensor]:
        """Past a donor's end, its last position is repeated."""
        out = {site: torch.empty(len(donors), length, *self._width(site)) for site in self._sites}
        batch = self._reference[donors]
        last = self._lengths[donors, None].clamp(max=length) - 1
        for chunk in self._caller.chunks(batch, torch.arange(batch.mask.shape[1]) == last):
            # A model that is itself ablated keys its noise by the donor's own row.
            _, trace = self._caller.recorded(replace(chunk, rows=donors[chunk.rows]), self._sites)
            place = torch.minimum(torch.arange(length), last[chunk.rows])
            for site, values in trace.items():
                out[site] = out[site].to(values)
                out[site][chunk.rows] = values[torch.arange(len(place))[:, None], place]
        return out


def _expand(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


def acting_positions(at: Positions, chunk: Chunk) -> Bool[Tensor, "batch pos"] | None:
    """Where in a chunk an intervention acts; None is everywhere."""
    if at is None:
        return None
    return select_in(at, chunk.rows, chunk.lengths, "at")[:, : chunk.tokens.shape[1]]


def replace_parts(
    parts: Iterable[Part], values: Values, where: Bool[Tensor, "batch pos"] | None = None
) -> Edits:
    """Edits that put `values` in place of these parts' outputs.

    An activation with fewer positions than the chunk, as in cached decoding, is its last ones.
    """
    by_site: dict[Site, list[int | None]] = {}
    for part in parts:
        by_site.setdefault(part.site, []).append(part.head)

    def edit(site: Site, x: Tensor) -> Tensor:
        new = values(site)[:, -x.shape[1] :]
        index = (..., by_site[site], slice(None)) if site.kind == "z" else (...,)
        new = new[index].to(x)
        if where is not None:
            new = torch.where(_expand(where[:, -x.shape[1] :].to(x.device), x), new, x[index])
        x = x.clone()
        x[index] = new
        return x

    return {site: partial(edit, site) for site in by_site}
