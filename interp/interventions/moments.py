"""The mean and the spread of activations at each position of a reference."""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.interp.predictors.calling import Caller
from mixlens.interp.stats.groups import Groups
from mixlens.models.forward.sites import Site
from mixlens.tasks.task import Batch

FEWEST_FOR_A_MEAN = 16
Table = dict[Site, Float[Tensor, "group power pos *width"]]


class Moments:
    """The means of the first `powers` powers of each activation, by position.

    A mean over few sequences is close to each of them, so that ablating changes too little. At a
    position that fewer than 16 reach, the 16 longest all count, the shorter by their last position.

    Attributes:
        whole: the moments over the whole reference, as a single group.
        borrowing_from: the first position at which shorter sequences count.
    """

    def __init__(
        self, caller: Caller, reference: Batch, sites: Sequence[Site], powers: int, groups: Groups
    ) -> None:
        self._caller, self._reference, self._sites = caller, reference, sites
        self._powers, self._groups, lengths = powers, groups, reference.mask.sum(dim=1)
        self.borrowing_from = int(lengths.topk(min(FEWEST_FOR_A_MEAN, len(lengths))).values[-1])
        self._counted = reference.mask | (lengths >= self.borrowing_from)[:, None]
        self._counts = self._counted.sum(dim=0).double()
        sums = self._sums(torch.zeros_like(lengths), 1, centres=None)
        self.whole = {
            site: total / _by_position(self._counts, total) for site, total in sums.items()
        }

    @cached_property
    def by_group(self) -> Table:
        """Each group's own moments, to first order, which exist even where it has no sequence."""
        labels = torch.from_numpy(self._groups.of(range(len(self._reference))))
        table = self._sums(labels, self._groups.number, centres=self.whole)
        for site, total in table.items():
            total *= _by_position(self._groups.number / self._counts, total)
            total += self.whole[site]
        return table

    def _sums(self, labels: Int[Tensor, "batch"], number: int, centres: Table | None) -> Table:
        """Sums within each label, of deviations if there are `centres`. Those need less precision."""
        sums: Table = {}
        length, dtype = len(self._counts), torch.float64 if centres is None else torch.float32
        for chunk, trace in self._caller.activations(self._reference, self._sites):
            counted = self._counted[chunk.rows]
            reach = length if counted[:, -1].any() else chunk.tokens.shape[1]
            places = torch.minimum(torch.arange(reach), chunk.lengths[:, None] - 1)
            for site, values in trace.items():
                x = values.cpu()
                if not chunk.lengths.eq(reach).all():
                    x = x[torch.arange(len(x))[:, None], places]
                x = x.to(dtype)
                x = x[:, None] if self._powers == 1 else torch.stack([x, x * x], dim=1)
                if centres is not None:
                    x = x - centres[site][:, :, :reach].to(dtype)
                if not counted[:, :reach].all():
                    x = x.where(counted[:, None, :reach][(..., *[None] * (x.ndim - 3))], 0)
                if site not in sums:
                    sums[site] = x.new_zeros(number, self._powers, length, *x.shape[3:])
                sums[site][:, :, :reach].index_add_(0, labels[chunk.rows], x)
        return sums


def _by_position(values: Float[Tensor, "pos"], like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 3))
