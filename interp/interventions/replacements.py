"""What replaces a knocked-out activation: its mean, zero, noise or another prompt's.

Means are taken over the reference, a sample of sequences. A donor is the sequence of the reference
whose activation a prompt gets in resample ablation. `Replacements.values` gives the replacements
for a chunk of prompts, and `replace_parts` turns them into the edits of a forward pass.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import few_sequences
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.groups import Groups
from mixlens.interp.inputs.batches import count_distinct
from mixlens.interp.inputs.parts import Part
from mixlens.interp.inputs.positions import Positions, select_in
from mixlens.models.forward.backend import Edits, Pointwise, Site
from mixlens.seeds import stream
from mixlens.tasks.task import Batch

Ablation = Literal["noise", "zero", "mean", "resample", "counterfactual", "matched_noise"]
UnpairedAblation = Literal["noise", "zero", "mean", "resample", "matched_noise"]
"""For analyses that draw prompts of their own, which have no counterfactuals."""
RANDOM = ("noise", "resample", "matched_noise")
FROM_MEANS = ("mean", "matched_noise")
FROM_A_SAMPLE = (*FROM_MEANS, "resample")
"""The ablations whose replacements have a sampling error of their own."""
FEWEST_FOR_A_MEAN = 16
FEW_SEQUENCES = 8
_LARGE_SAMPLE = 100
_FLOATS_FOR_GROUPS = 2**27
_FLOATS_FOR_NOISE = 2**24

Values = Callable[[Site], Float[Tensor, "#batch pos *width"]]
"""The replacement at each site, for one chunk and one draw."""
Labels = Int[np.ndarray, "batch"]
"""For each row of a chunk, the group of the reference that its means or donors come from."""


class Replacements:
    """One kind of ablation for one model, with its means and donors frozen.

    Args:
        intervals: whether the values will also be asked for within groups.

    Attributes:
        groups: those from which the sampling error of means or donors is found, if they have any.
    """

    def __init__(
        self,
        caller: Caller,
        ablation: str,
        reference: Batch | None,
        sites: Iterable[Site],
        seed: int = 0,
        *,
        intervals: bool = True,
    ) -> None:
        if reference is None and ablation not in ("noise", "zero"):
            raise MixlensError(
                f"{ablation} ablation needs reference data to take its values from: give a task or "
                'prompts, as in apply(model, task), or use the ablation "zero", which needs none'
            )
        self._caller, self._sites = caller, sorted(set(sites))
        self.ablation, self._seed = ablation, seed
        self._notes: dict[str, None] = {}
        self._drawn: dict[tuple[object, ...], Tensor] = {}
        self._room_for_noise = _FLOATS_FOR_NOISE
        self._late_checked = False
        self.groups: Groups | None = None
        if reference is None:
            return
        self._reference, self._lengths = reference, reference.mask.sum(dim=1)
        if ablation in FROM_A_SAMPLE:
            powers = {"resample": 0, "mean": 1, "matched_noise": 2}[ablation]
            # By the model's size and not by the sites, so that all its experiments share groups.
            cfg = caller.backend.cfg
            width = powers * cfg.n_layers * (cfg.n_heads * cfg.d_head + cfg.d_model)
            room = _FLOATS_FOR_GROUPS // max(1, width * reference.mask.shape[1])
            self.groups = Groups.for_reference(
                len(reference), seed, max(4, room) if intervals else 1
            )
            if ablation == "mean":
                self.groups = self.groups.with_shrinking()
            if powers:
                self._moments = Moments(caller, reference, self._sites, powers, self.groups)

    def note(self, *warnings: str) -> None:
        """Add to the warnings of the result that these replacements go into."""
        self._notes |= dict.fromkeys(warnings)

    def check_sample_sizes(self, chosen: Bool[Tensor, "batch pos"]) -> None:
        """Add a warning if few prompts, or few sequences of the reference, reach these positions."""
        self._late_checked = True
        self.note(
            *self._late_positions(chosen.sum(dim=0)), *few_sequences(int(chosen.any(dim=1).sum()))
        )

    def warnings(self) -> list[str]:
        if self.groups is None:
            return list(self._notes)
        distinct = count_distinct(self._reference, FEW_SEQUENCES)
        if distinct < FEW_SEQUENCES:
            small = (
                f"the reference has only {distinct} of the {FEW_SEQUENCES} sequences "
                "that its means or donors need, so they are uncertain, and effects on those same "
                "sequences come out too small: give a reference with more different sequences"
            )
            return [small, *self._notes]
        if self._late_checked:
            return list(self._notes)
        return [*self._late_positions(self._reference.mask.sum(dim=0)), *self._notes]

    def _late_positions(self, uses: Int[Tensor, "pos"]) -> list[str]:
        """A warning if over a tenth of the `uses` of replacements are where few sequences reach."""
        if self.groups is None:
            return []
        least = FEWEST_FOR_A_MEAN if self.ablation in FROM_MEANS else FEW_SEQUENCES
        least = min(least, len(self._lengths))
        first = int(self._lengths.topk(least).values[-1])
        if uses[first:].sum() <= 0.1 * uses.sum():
            return []
        outcome = "effects there may come out too small"
        if self.ablation in FROM_MEANS:
            outcome = "their means also take in the last positions of shorter ones"
        return [
            f"late positions, from {first} on, occur in under {least} sequences of the reference, "
            f"so {outcome}: give a reference with more long sequences"
        ]

    def values(
        self,
        chunk: Chunk,
        draw: int = 0,
        grouped: bool = False,
        units: Int[Tensor, "row"] | None = None,
    ) -> Values:
        """Each site's replacement is made when it is first asked for, and then kept.

        Args:
            grouped: each row takes its means or donors from its own group of the reference.
            units: for each row of the whole batch, the number by which it is put in a group. Rows
                that an interval resamples together need the same one. By default the row's own.
        """
        length = chunk.tokens.shape[1]
        if self.ablation == "zero":
            return lambda site: torch.zeros(1, length, *self._width(site))
        if self.ablation == "noise":
            return cache(partial(self._noise, chunk.rows.tolist(), length, draw))
        labels = None
        if grouped and self.groups is not None:
            labels = self.groups.of(chunk.rows if units is None else units[chunk.rows])
        if self.ablation in FROM_MEANS:
            return self._from_means(chunk, draw, labels)
        resampled = self.ablation == "resample"
        donors = self._donors(chunk, draw, labels) if resampled else self._paired(chunk)
        return self._activations_of(donors, length).__getitem__

    def _from_means(self, chunk: Chunk, draw: int, labels: Labels | None) -> Values:
        length, longest = chunk.tokens.shape[1], int(self._lengths.max())
        if length > longest and length > self._longest_allowed():
            raise MixlensError(
                f"a prompt has {length} tokens, but the reference's longest has {longest}, so "
                "later positions have no mean: give a reference with longer sequences"
            )
        places = slice(length) if length <= longest else torch.arange(length).clamp(max=longest - 1)

        def at(site: Site) -> Tensor:
            moments = self._moments.whole if labels is None else self._moments.by_group
            table = moments[site][:, :, places]
            table = table if labels is None else table[labels]
            mean = self._moments.origin[site][places] + table[:, 0]
            if self.ablation == "mean":
                return mean
            spread = (table[:, 1] - table[:, 0] ** 2).clamp(min=0).sqrt()
            return mean + spread * self._noise(chunk.rows.tolist(), length, draw, site).to(mean)

        return cache(at)

    def _longest_allowed(self) -> int:
        """The longest prompt that has means.

        A task's sample may miss its rare longest lengths. Those get the mean at its last position.
        """
        task, longest = self._reference.task, int(self._lengths.max())
        thins_out = len(self._lengths) >= _LARGE_SAMPLE and self._moments.borrowing_from < longest
        if task is not None and (thins_out or task.length <= 1.1 * longest):
            return task.length
        return longest

    def _width(self, site: Site) -> tuple[int, ...]:
        return self._caller.backend.width(site)

    def _noise(self, rows: list[int], length: int, draw: int, site: Site) -> Tensor:
        """Standard normal noise. Every knockout of these rows gets the same, so some is cached."""
        key = length, draw, site, *rows
        if key in self._drawn:
            return self._drawn[key]
        # A stream for each sequence, read in order of position: no batching can change it.
        noise = np.empty((len(rows), length, *self._width(site)), dtype=np.float32)
        for row, into in zip(rows, noise, strict=True):
            rng = stream(self._seed, f"noise {site.kind}", draw, site.layer, row)
            rng.standard_normal(dtype=np.float32, out=into)
        if noise.size > self._room_for_noise:
            return torch.from_numpy(noise)
        self._room_for_noise -= noise.size
        return self._drawn.setdefault(key, torch.from_numpy(noise))

    def _donors(self, chunk: Chunk, draw: int, labels: Labels | None) -> Int[Tensor, "batch"]:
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
        if labels is not None and self.groups is not None:
            of_donors = self.groups.of(order)
            for index, (row, label) in enumerate(zip(chunk.rows.tolist(), labels, strict=True)):
                own = order[((of_donors == label) & (order != row))[: enough[index]].nonzero()]
                if len(own):
                    donors[index] = int(stream(self._seed, "group donor", draw, row).choice(own))
        return torch.tensor(donors)

    def _paired(self, chunk: Chunk) -> Int[Tensor, "batch"]:
        too_few = chunk.rows.max() >= len(self._lengths)
        if too_few or not torch.equal(self._lengths[chunk.rows], chunk.lengths):
            raise MixlensError("each prompt needs one counterfactual, of the prompt's own length")
        return chunk.rows

    def _activations_of(self, donors: Int[Tensor, "batch"], length: int) -> dict[Site, Tensor]:
        """The donors' activations at each site. Past a donor's end its last position repeats."""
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


Table = dict[Site, Float[Tensor, "group power pos *width"]]


class Moments:
    """The means of the first `powers` powers of each activation, by position.

    A mean over few sequences is close to each of them, so that ablating changes too little. At a
    position that fewer than 16 reach, the 16 longest all count, the shorter by their last position.

    Attributes:
        origin: one sequence's activations. The moments are about these, which keeps float32 exact
            enough where an activation is far larger than its spread.
        whole: the moments over the whole reference, as a single group.
        by_group: each group's own, drawn towards `whole` as `Groups.shrunk_by` says. They are taken
            to first order, so they exist even where a group has no sequence.
        borrowing_from: the first position at which shorter sequences count.
    """

    def __init__(
        self, caller: Caller, reference: Batch, sites: Sequence[Site], powers: int, groups: Groups
    ) -> None:
        lengths = reference.mask.sum(dim=1)
        self.borrowing_from = int(lengths.topk(min(FEWEST_FOR_A_MEAN, len(lengths))).values[-1])
        counted = reference.mask | (lengths >= self.borrowing_from)[:, None]
        counted = counted[:, : int(lengths.max())]
        labels = torch.from_numpy(groups.of(range(len(reference))))
        self.origin: dict[Site, Float[Tensor, "pos *width"]] = {}
        self.whole: Table = {}
        self.by_group: Table = {}
        for chunk, trace in caller.activations(reference, sites):
            for site, x in trace.items():
                self._add(site, x, chunk, counted[chunk.rows], labels[chunk.rows], powers, groups)

        counts = torch.zeros(groups.number, counted.shape[1]).index_add(0, labels, counted.float())
        for site, sums in self.by_group.items():
            own = _expand(counts[:, None].to(sums), sums)
            total = own.sum(dim=0)
            self.whole[site] = whole = sums.sum(dim=0, keepdim=True) / total
            sums.addcmul_(own, whole, value=-1)
            sums.mul_(groups.number / groups.shrunk_by / total).add_(whole)

    def _add(
        self,
        site: Site,
        x: Float[Tensor, "batch pos *width"],
        chunk: Chunk,
        counted: Bool[Tensor, "batch longest"],
        labels: Int[Tensor, "batch"],
        powers: int,
        groups: Groups,
    ) -> None:
        """Add a chunk to the sums in `by_group`. The first chunk begins with the longest sequence."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if site not in self.origin:
            self.origin[site] = x[0].clone()
            self.by_group[site] = x.new_zeros(groups.number, powers, *x.shape[1:])
        reach = counted.shape[1] if counted[:, -1].any() else x.shape[1]
        if not chunk.lengths.eq(reach).all():
            places = torch.minimum(torch.arange(reach), chunk.lengths[:, None] - 1)
            x = x[torch.arange(len(x))[:, None], places]
        x = x - self.origin[site][:reach]
        if not counted[:, :reach].all():
            x = x.where(_expand(counted[:, :reach].to(x.device), x), 0)
        x = x[:, None] if powers == 1 else torch.stack([x, x * x], dim=1)
        self.by_group[site][:, :, :reach].index_add_(0, labels.to(x.device), x)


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
        by_site.setdefault(part.site, []).append(part.index)

    def edit(site: Site, x: Tensor) -> Tensor:
        new = values(site)[:, -x.shape[1] :]  # from `Replacements.values`, such as the means
        new = new.to(x)
        if where is not None:
            new = torch.where(_expand(where[:, -x.shape[1] :].to(x.device), x), new, x)
        if site.kind not in ("z", "post"):
            return x.clone().copy_(new)
        # One mask as long as a sequence is much faster than indexing heads that are a few wide.
        replaced = torch.zeros(x.shape[1:], dtype=torch.bool)
        replaced[(slice(None), by_site[site])] = True
        return torch.where(replaced.to(x.device), new, x)

    return {site: Pointwise(edit, site) for site in by_site}
