"""A vector in the residual stream for each component of a task (Yan et al. 2026)."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.probes import probe_targets, residual_streams
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array
from mixlens.models.forward.backend import ends_with_heads
from mixlens.models.forward.sites import Site
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task, require_size, require_task

_FEWEST_SEQUENCES = 3
# A share of variance below this is rounding.
_ROUNDING = 1e-9


def _streams(model: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> dict[str, Tensor]:
    """The residual stream `[selected, d_model]` after the embedding, each layer's heads, each MLP."""
    backend = Caller(model).backend
    cfg, layers = backend.cfg, range(backend.cfg.n_layers)
    # Where an MLP runs beside its layer's heads, the stream is never between them.
    between = not (cfg.attn_only or cfg.parallel_attn_mlp)
    between = between and not any(backend.lacks(Site("resid_mid", layer)) for layer in layers)
    names = ["embed"]
    for layer in layers:
        names += [f"{layer}.*"] * between + [
            f"{layer}.*" if ends_with_heads(cfg, layer) else f"mlp{layer}"
        ]
    return dict(zip(names, residual_streams(model, batch, chosen, between=between), strict=True))


class _Regression:
    """Least squares of the stream on position, token and posterior. Half of the sequences fit it.

    Subtracting each position's mean from both sides equals fitting a vector for each position.

    Attributes:
        chosen: the positions that are used. A held-out one needs a fitted sequence that reaches it.
        evidence: for each component, how many fitted sequences the posterior assigns to it.
    """

    def __init__(self, task: Task, batch: Batch, chosen: Tensor, seed: int) -> None:
        order = torch.from_numpy(stream(seed, "task vectors").permutation(len(batch)))
        fitted = order[::2]
        self.chosen = chosen & chosen[fitted].any(dim=0)
        self._rows, self._positions = self.chosen.nonzero(as_tuple=True)
        self._fits = torch.isin(self._rows, fitted)
        if min(len(self._rows[part].unique()) for part in (self._fits, ~self._fits)) < 2:
            raise MixlensError("task vectors need more sequences: two to fit and two to score")
        _, self.names, posterior = probe_targets(task, batch, "posterior")
        if len(self.names) < 2:
            raise MixlensError("task vectors tell components apart: give a task with at least two")
        tokens, real = batch.tokens[self.chosen], batch.tokens.ndim == 3
        tokens = tokens if real else tokens.unique(return_inverse=True)[1]
        width = tokens.shape[1] if real else int(tokens.max())
        require_size("the regression", 12 * len(tokens) * (width + len(self.names)))
        last = batch.mask.sum(dim=1) - 1
        self.evidence = posterior[fitted, last[fitted]].sum(dim=0)
        # The control fits each sequence's stream to the posteriors of another sequence.
        others = torch.arange(len(batch)).index_copy(0, fitted, fitted.roll(1))[self._rows]
        shuffled = posterior[others, self._positions.minimum(last[others])]
        token = (tokens if real else F.one_hot(tokens)).double()
        designs = [torch.cat([token, beta], dim=1) for beta in (posterior[self.chosen], shuffled)]
        self._designs = [self._centred(design) for design in (*designs, token)]
        # Posteriors sum to 1, so only differences between vectors are determined. The solution of
        # least norm is the one whose vectors sum to 0.
        grams = (x[self._fits].T @ x[self._fits] for x in self._designs)
        self._inverses = [torch.linalg.pinv(g, rtol=_ROUNDING, hermitian=True) for g in grams]

    def _centred(self, values: Float[Tensor, "selected width"]) -> Float[Tensor, "selected width"]:
        places, length = self._positions[self._fits], self.chosen.shape[1]
        sums = values.new_zeros(length, values.shape[1]).index_add(0, places, values[self._fits])
        return values - (sums / places.bincount(minlength=length)[:, None])[self._positions]

    def __call__(self, resid: Float[Tensor, "selected d_model"]) -> tuple[Array, Array]:
        """The task vectors, and squared errors `[held-out sequence, 4]`.

        The errors are those of the full model, the control, the token alone and the position alone.
        """
        y, fits = self._centred(resid.double()), self._fits
        pairs = zip(self._inverses, self._designs, strict=True)
        solved = [inverse @ (x[fits].T @ y[fits]) for inverse, x in pairs]
        errors = [y[~fits] - x[~fits] @ w for x, w in zip(self._designs, solved, strict=True)]
        squares = torch.stack([error.square().sum(dim=1) for error in (*errors, y[~fits])], dim=1)
        rows, index = self._rows[~fits].unique(return_inverse=True)
        sums = squares.new_zeros(len(rows), 4).index_add(0, index, squares)
        return solved[0][-len(self.names) :].numpy(), sums.numpy()


def _shares(errors: Array, seed: int) -> dict[str, Any]:
    """From squared errors `[sequence, after, 4]`. Of no variance at all, none is explained."""

    def statistic(counts: Array) -> Array:
        full, control, token, position = np.moveaxis(np.tensordot(counts, errors, axes=1), -1, 0)
        pairs = (full, position), (full, token), (control, token)
        shares = [np.where(b > _ROUNDING * position, 1 - a / b.clip(1e-300), 0) for a, b in pairs]
        return np.stack(shares, axis=1)

    shares, variables = bootstrap.estimate(statistic, len(errors), seed=seed), dict[str, Any]()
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
        positions: the positions that are fitted and scored, such as "50%:". By default all.
        n_sequences: how many sequences to sample. Half fit the vectors, and half score them.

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
            coords = {"after": list(streams), "component": regression.names}
            coords["d_model"] = list(range(vectors[0].shape[1]))  # type: ignore[arg-type]
            settings = {"task": describe_task(used)}
            return make_result("task_vectors", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
