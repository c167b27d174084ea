"""Edit a model, and decompose it again.

Knockouts (`attribute`), clamps (`clamp_layers`) and grafts (`graft_sweep`) all ask how an edit moves
the mechanisms' weights. The intact and the edited models are fitted on the same sequences, and each
resample of those sequences refits all of them, so the intervals of the changes are paired.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.blend import Blend, allowing_for_confounds
from mixlens.interp.analyses.decomposition import MIN_R2, Decomposer
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.groups import Groups, Intervals

Solver = Callable[[Array], Array]
"""From how often each sequence is drawn, `[resample, sequence]`, to each model's weights and then its
R², `[resample, model, mechanism + 1]`. The intact model comes first."""
Derived = Callable[[Array, Array], Array]
"""From the models' weights `[resample, model, mechanism]` and R² `[resample, model, 1]` to further
quantities that need intervals, `[resample, row, mechanism]`."""


def solver_of(blends: Sequence[Blend]) -> Solver:
    return lambda counts: np.stack([blend.solve(counts) for blend in blends], axis=1)


class Refit(NamedTuple):
    """After each edit: `weight[edit, mechanism]`, its `change` from the intact model, and `r2[edit]`.

    `derived[row, mechanism]` holds the analysis's further quantities.
    """

    weight: Estimate
    change: Estimate
    r2: Estimate
    derived: Estimate


class IntactFit:
    """The decomposition of the model before any edit, with which the edited models are compared.

    Args:
        decomposer: with one space.
        predicted: the intact model's predictions on the decomposer's fitted sequences.
    """

    def __init__(
        self, decomposer: Decomposer, predicted: Float[Tensor, "batch pos scored"]
    ) -> None:
        [self.fit], self._seed = decomposer.fits, decomposer.seed
        self.blend = Blend(self.fit, predicted)
        fitted = self.blend.fitted(predicted, decomposer.names, self._seed)
        self.weight, self.r2, self.warnings = fitted.weight, fitted.r2, fitted.warnings

    def variables(self) -> dict[str, Any]:
        return self.weight.variables("weight", ["mechanism"]) | self.r2.variables("r2")

    def refit(
        self,
        solvers: Sequence[Solver],
        n_edits: int,
        derived: Derived,
        groups: Groups | None = None,
    ) -> Refit:
        """Compare the edited models with the intact one, in one bootstrap over the sequences.

        Args:
            solvers: one; or with `groups`, a second for the ablation within groups.
            n_edits: how many of the models that follow the intact one are reported. Any further
                ones, such as controls, serve only `derived`.
            groups: of an ablation, so that the intervals hold the error of its means and donors.
        """
        edited = slice(1, 1 + n_edits)

        def statistic(solve: Solver, counts: Array) -> Array:
            solved = solve(counts)
            weights, r2 = solved[..., :-1], solved[..., -1:]
            after = weights[:, edited]
            r2_after = np.broadcast_to(r2[:, edited], after.shape)
            rows = after, after - weights[:, :1], r2_after, derived(weights, r2)
            return np.concatenate(rows, axis=1)

        statistics = [partial(statistic, solve) for solve in solvers]
        rows = Intervals(groups, self._seed).estimate(statistics, np.arange(len(self.fit.gram)))
        weight, change, r2 = (rows.at(np.s_[i * n_edits : (i + 1) * n_edits]) for i in range(3))
        return Refit(
            allowing_for_confounds(weight, self.fit),
            self.possible_change(change, self.weight),
            r2.at(np.s_[:, 0]).mapped(lambda share: share.clip(0, 1)),
            rows.at(np.s_[3 * n_edits :]),
        )

    def fit_variables(self, refit: Refit, dim: str) -> dict[str, Any]:
        """The intact `weight` and `r2`; `r2_after[dim]`; and `poor_fit[dim]`, before or after."""
        variables = self.variables() | refit.r2.variables("r2_after", [dim])
        return variables | {"poor_fit": (dim, np.minimum(refit.r2.value, self.r2.value) < MIN_R2)}

    def possible_change(self, change: Estimate, before: Estimate) -> Estimate:
        """Changes `[..., mechanism]` of the weights `before`, with intervals cut to what is possible.

        A weight can't fall below 0 or rise above 1. It is itself known only to within its interval,
        so the ends of that interval set these limits.
        """
        low, high = change.low.copy(), change.high.copy()
        for group in self.fit.confounded:
            rise = change.high[..., group].sum(axis=-1, keepdims=True)
            low[..., group], high[..., group] = -1, before.high[..., group] + rise
        lowest = np.minimum(-before.high, change.value)
        highest = np.maximum(1 - before.low, change.value)
        return Estimate(change.value, low.clip(lowest, highest), high.clip(lowest, highest))
