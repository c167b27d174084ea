"""A vector in the residual stream for each component of a task (Yan et al. 2026)."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.points import point_numbers, posterior_at
from mixlens.interp.analyses.probes import affordable, residual_streams
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.models.forward.backend import Site, ends_with_heads
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task, require_size, require_task

_FEWEST_SEQUENCES = 3
# A share of variance below this is rounding.
_ROUNDING = 1e-9
# Less evidence for a vector than this share of one sequence is a mere trace.
_TRACE = 0.1


def _streams(model: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> dict[str, Tensor]:
    """The residual stream `[selected, d_model]` after the embedding, each layer's heads, each MLP."""
    backend = Caller(model).backend
    cfg, layers = backend.cfg, range(backend.cfg.n_layers)
    # Where an MLP runs beside its layer's heads, the stream is never between them.
    between = not (cfg.attn_only or cfg.parallel_attn_mlp)
    between = between and not any(backend.lacks(Site("resid_mid", layer)) for layer in layers)
    names = ["embed"]
    for layer in layers:
        if between:
            names.append(f"{layer}.*")
        names.append(f"{layer}.*" if ends_with_heads(cfg, layer) else f"mlp{layer}")
    return dict(zip(names, residual_streams(model, batch, chosen, between=between), strict=True))


class _Regression:
    """Least squares of the stream on position, token and posterior. Half of the sequences fit it.

    Subtracting each position's mean from both sides equals fitting a vector for each position.

    Attributes:
        chosen: the positions that are used. A held-out one needs a fitted sequence that reaches it.
        evidence: for each component, how many fitted sequences the posterior assigns to it.
    """

    def __init__(self, task: Mixed, batch: Batch, chosen: Tensor, seed: int) -> None:
        self.names = list(task.component_names)
        if len(self.names) < 2:
            raise MixlensError("task vectors tell components apart: give a task with at least two")
        real = batch.tokens.ndim == 3
        width = batch.tokens.shape[2] if real else len(batch.tokens[chosen].unique())
        require_size("the regression", 16 * (width + len(self.names)) ** 2)
        chosen = affordable(chosen, width + len(self.names), seed)
        order = torch.from_numpy(stream(seed, "task vectors").permutation(len(batch)))
        fitted = order[::2]
        self.chosen = chosen & chosen[fitted].any(dim=0)
        self._rows, self._positions = self.chosen.nonzero(as_tuple=True)
        self._fits = torch.isin(self._rows, fitted)
        if min(len(self._rows[part].unique()) for part in (self._fits, ~self._fits)) < 2:
            raise MixlensError("task vectors need more sequences: two to fit and two to score")
        own, shuffled, self.evidence = self._posteriors(task, batch, fitted)
        tokens = batch.tokens[self.chosen]
        token = (tokens if real else F.one_hot(tokens.unique(return_inverse=True)[1])).float()
        designs = (torch.cat([token, *beta], dim=1) for beta in ([own], [shuffled], []))
        self._designs = [self._centred(design) for design in designs]
        # Posteriors sum to 1, so only differences between vectors are determined. The solution of
        # least norm is the one whose vectors sum to 0. A component that no fitted sequence has
        # would get a huge vector from its traces in the posteriors, so those are left out.
        least = (
            _TRACE * len(self._rows) / len(batch)
            if self.evidence.min() < _FEWEST_SEQUENCES
            else 0.0
        )
        self._inverses = [
            torch.linalg.pinv(x.T @ x, atol=least, rtol=_ROUNDING, hermitian=True)
            for x, _ in self._designs
        ]

    def _posteriors(
        self, task: Mixed, batch: Batch, fitted: Tensor
    ) -> tuple[Tensor, Tensor, Float[Tensor, "component"]]:
        """At each point its own posterior and the control's, and then the `evidence`."""
        last = batch.mask.sum(dim=1) - 1
        # The control fits each sequence's stream to the posteriors of another sequence.
        others = torch.arange(len(batch)).index_copy(0, fitted, fitted.roll(1))[self._rows]
        places = [
            (self._rows, self._positions),
            (others, self._positions.minimum(last[others])),
            (fitted, last[fitted]),
        ]
        needed = torch.zeros_like(self.chosen)
        for place in places:
            needed[place] = True
        posterior, numbers = posterior_at(task, batch, needed), point_numbers(needed)
        own, shuffled, final = (posterior[numbers[place]] for place in places)
        return own, shuffled, final.sum(dim=0)

    def _centred(self, values: Float[Tensor, "selected width"]) -> tuple[Tensor, Tensor]:
        """The fitted points and the held-out ones, in float64, less each position's fitted mean."""
        fitted, held_out = values[self._fits].double(), values[~self._fits].double()
        places, length = self._positions[self._fits], self.chosen.shape[1]
        sums = fitted.new_zeros(length, values.shape[1]).index_add_(0, places, fitted)
        means = sums / places.bincount(minlength=length)[:, None]
        return fitted.sub_(means[places]), held_out.sub_(means[self._positions[~self._fits]])

    def __call__(self, resid: Float[Tensor, "selected d_model"]) -> tuple[Array, Array]:
        """The task vectors, and squared errors `[held-out sequence, 4]`.

        The errors are those of the full model, the control, the token alone and the position alone.
        """
        fitted, held_out = self._centred(resid)
        pairs = zip(self._inverses, self._designs, strict=True)
        solved = [inverse @ (x.T @ fitted) for inverse, (x, _) in pairs]
        fits = zip(self._designs, solved, strict=True)
        errors = [torch.addmm(held_out, x, w, alpha=-1).norm(dim=1) for (_, x), w in fits]
        squares = torch.stack([*errors, held_out.norm(dim=1)], dim=1).square()
        rows, index = self._rows[~self._fits].unique(return_inverse=True)
        sums = squares.new_zeros(len(rows), 4).index_add(0, index, squares)
        return solved[0][-len(self.names) :].numpy(), sums.numpy()


def _shares(errors: Array, seed: int) -> dict[str, Any]:
    """From squared errors `[sequence, after, 4]`. Where there is no variance, R² is 0."""

    def statistic(counts: Array) -> Array:
        full, control, token, position = np.moveaxis(np.tensordot(counts, errors, axes=1), -1, 0)
        pairs = (full, position), (full, token), (control, token)
        shares = [np.where(b > _ROUNDING * position, 1 - a / b.clip(1e-300), 0) for a, b in pairs]
        return np.stack(shares, axis=1)

    shares = bootstrap.estimate(statistic, len(errors), seed=seed)
    variables: dict[str, Any] = {}
    for index, name in enumerate(("r2", "task_r2", "task_r2_control")):
        variables |= shares.at(index).variables(name, ["after"])
    return variables


@analysis()
def task_vectors(
    model: Source,
    task: Task | None = None,
    *,
    positions: Positions = None,
    n_sequences: Sequences = 1000,
    seed: Seed = 0,
) -> xr.Dataset:
    """Find a vector in the residual stream for each component of the task, at each depth.

    The stream is fitted as its position's mean + a vector for the current token + Σᵢ βᵢ θᵢ, where β
    is the exact posterior over components and θᵢ is component i's task vector.

    Args:
        model: a transformer; or a `Series` or a `Sweep`, which add the dimension `step` and the
            sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        positions: the positions that are fitted and scored, such as "50%:". By default all. As in
            `probe`, a random sample of them is used past 131,072 in all.
        n_sequences: how many sequences to sample. Half fit the vectors, and half score them.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `vector[after, component, d_model]`, where `after` names the part that wrote last: "embed",
        "0.*", "mlp0" and so on. The vectors sum to 0 over components, and `Steer` takes the
        difference of two. On held-out sequences: `r2[after]`, the share of the variance around each
        position's mean that is explained; `task_r2`, the share of what position and token leave
        that the task vectors explain; and `task_r2_control`, the same for vectors fitted to the
        posteriors of other sequences.

    Example:
        >>> task = ml.MarkovMixture(n_chains=3, length=32)
        >>> result = ml.task_vectors(ml.circuits.retrieval_model(task), task, n_sequences=60)
        >>> result["vector"].sel(after="1.*").dims
        ('component', 'd_model')
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_task(task_or_default(task, own))
        if not isinstance(used, Mixed):
            raise MixlensError(
                "task vectors need the posterior over components: give a task with log_likelihoods"
            )
        batch = used.sample(n_sequences, seed=seed)
        regression = _Regression(used, batch, select(positions, batch.mask), seed)
        rare = int((regression.evidence < _FEWEST_SEQUENCES).sum())
        notes = []
        if rare:
            notes.append(
                f"{rare} of {len(regression.names)} components have under {_FEWEST_SEQUENCES} fitted "
                "sequences, so their task vectors are mostly noise: fit the vectors on more sequences"
            )

        def analyse(predictor: Any) -> xr.Dataset:
            streams = _streams(predictor, batch, regression.chosen)
            vectors, errors = zip(*map(regression, streams.values()), strict=True)
            variables = _shares(np.stack(errors, axis=1), seed)
            dims = "after", "component", "d_model"
            variables["vector"] = dims, np.stack(vectors).astype(np.float32)
            coords = {
                "after": list(streams),
                "component": regression.names,
                "d_model": np.arange(vectors[0].shape[1]),
            }
            settings = {"task": describe_task(used), "n_points": int(regression.chosen.sum())}
            return make_result("task_vectors", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
