"""Does the residual stream represent the posterior? A linear probe, against a shuffled control."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Bool, Float
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.batches import Data, as_batch, describe_data
from mixlens.interp.inputs.options import Seed, Sequences, Token
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import tokenised
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.models.forward.hooked import hooks
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Believing, Mixed, belief_names
from mixlens.tasks.mixture import posterior
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task, require_size, require_task

Target = Literal["auto", "posterior", "belief"]
_RIDGE = 1e-2
_MOST_POINTS = 4000
_MOST_CORNERS = 12


def probe_targets(
    task: Task, batch: Batch, target: str
) -> tuple[str, list[str], Float[Tensor, "batch pos corner"]]:
    if target != "posterior" and isinstance(task, Believing):
        beliefs = _without_padding(task.belief, batch)
        return "belief", belief_names(task, beliefs.shape[-1]), beliefs
    if target == "belief" or not isinstance(task, Mixed):
        needed = "belief(tokens)" if target == "belief" else "log_likelihoods(tokens)"
        raise MixlensError(f"this task has no {needed} to take the probe's target from")
    posteriors = _without_padding(partial(posterior, task), batch).exp()
    return "posterior", list(task.component_names), posteriors


def _without_padding(function: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """Padding could make a prompt impossible, so each length is computed separately."""
    lengths = batch.mask.sum(dim=1)
    groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
    parts = [function(batch.tokens[rows, : lengths[rows[0]]]) for rows in groups]
    padded = [F.pad(part, (0, 0, 0, batch.mask.shape[1] - part.shape[1])) for part in parts]
    return torch.cat(padded)[torch.cat(groups).argsort()]


def _streams(
    model: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "depth selected d_model"]:
    """The residual stream before the first block and after each."""
    caller = Caller(model, hooked=True)
    cfg = caller.transformer.cfg
    names = ["blocks.0.hook_resid_pre"]
    names += [f"blocks.{layer}.hook_resid_post" for layer in range(cfg.n_layers)]
    require_size("the residual streams to probe", len(names) * int(chosen.sum()) * cfg.d_model)
    out = torch.empty(len(names), int(chosen.sum()), cfg.d_model, dtype=torch.float32)
    place, outputs = chosen.flatten().cumsum(dim=0).view(chosen.shape) - 1, dict[str, Tensor]()
    readers = {name: partial(outputs.__setitem__, name) for name in names}
    for chunk in caller.chunks(batch, chosen):
        with hooks(caller.transformer, readers):
            caller(chunk)
        for into, name in zip(out, names, strict=True):
            into[chunk.take(place)] = outputs[name].float().cpu()[chunk.select]
    if not out.isfinite().all():
        raise MixlensError("the model's residual stream holds NaN or infinity")
    return out


class _Probe:
    """Half of the sequences fit the probe, and the other half score it."""

    def __init__(self, values: Tensor, chosen: Bool[Tensor, "batch pos"], seed: int) -> None:
        self._rows, positions = (index.numpy() for index in chosen.nonzero(as_tuple=True))
        self.values, self._seed, rng = values[chosen].double().numpy(), seed, stream(seed, "probe")
        self.held_out = (rng.permutation(len(chosen)) % 2 == 1)[self._rows]
        if min(len(set(self._rows[part])) for part in (self.held_out, ~self.held_out)) < 2:
            raise MixlensError("a probe needs more sequences: at least two to fit and two to score")
        if np.ptp(self.values[self.held_out], axis=0).max() < 1e-9:
            raise MixlensError(
                "the probe's target is the same everywhere: there is nothing to find"
            )
        # The control keeps what the position alone tells, and nothing of the sequence.
        self.shuffled = self.values.copy()
        for position in np.unique(positions):
            places = np.flatnonzero((positions == position) & ~self.held_out)
            self.shuffled[places] = self.values[rng.permutation(places)]

    def predictions(self, features: Array, values: Array) -> Array:
        regression = make_pipeline(StandardScaler(), Ridge(_RIDGE))
        regression.fit(features[~self.held_out], values[~self.held_out])
        predicted: Array = regression.predict(features[self.held_out])
        return predicted

    def r2(self, predictions: list[Array]) -> Estimate:
        truth = self.values[self.held_out]
        rows = np.unique(self._rows[self.held_out], return_inverse=True)[1]
        squares = [((p - truth) ** 2).sum(axis=1) for p in [*predictions, truth.mean(axis=0)]]
        sums = np.stack([np.bincount(rows, square) for square in squares], axis=1)
        errors, spread = sums[:, :-1], sums[:, -1:]
        return bootstrap.estimate(
            lambda c: 1 - (c @ errors) / (c @ spread), len(sums), seed=self._seed
        )


@analysis()
def probe(
    model: Source,
    task: Task | None = None,
    *,
    data: Data | None = None,
    target: Target = "auto",
    positions: Positions = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = 1000,
    seed: Seed = 0,
) -> xr.Dataset:
    """Regress the task's posterior over components, or its belief state, on the residual stream.

    Args:
        data: prompts of your own in place of the task's.
        target: the "posterior" over components or the "belief" over hidden states. "auto" is the
            belief where the task has one.
        n_sequences: how many sequences to sample. Half fit the probe, and half score it.

    Returns:
        `r2[depth]` on held-out sequences, where depth counts the blocks passed; `r2_control`, of a
        probe fitted to targets shuffled among sequences. With up to 12 components or states (the
        corners of the simplex), the target `exact[point, corner]` and the deepest probe's
        `decoded[point, corner]`, at up to 4,000 distinct held-out points.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> ml.probe(model, task, positions=":8", n_sequences=20)["r2"].dims
        ('depth',)
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_task(task_or_default(task, getattr(data, "task", None) or own))
        source = used if data is None else tokenised(data, model)
        batch = as_batch(source, n_sequences=n_sequences, seed=seed, pad_token=pad_token, bos=bos)
        chosen = select(positions, batch.mask)
        kind, corners, values = probe_targets(used, batch, target)
        fitter = _Probe(values, chosen, seed)
        exact = fitter.values[fitter.held_out]
        # Most sequences end up in a few corners, so each distinct target is shown once.
        distinct = np.unique(exact.round(4), axis=0, return_index=True)[1]
        shown = np.sort(stream(seed, "points").permutation(distinct)[:_MOST_POINTS])
        settings = {
            "task": describe_task(used),
            "data": describe_data(source, batch),
            "target": kind,
        }

        def analyse(predictor: Any) -> xr.Dataset:
            streams = _streams(predictor, batch, chosen)
            real, control = (
                [fitter.predictions(depth.double().numpy(), wanted) for depth in streams]
                for wanted in (fitter.values, fitter.shuffled)
            )
            variables = fitter.r2(real).variables("r2", ["depth"])
            variables |= fitter.r2(control).variables("r2_control", ["depth"])
            coords: dict[str, Any] = {"depth": np.arange(len(streams))}
            if len(corners) <= _MOST_CORNERS:
                for name, points in {"exact": exact, "decoded": real[-1]}.items():
                    variables[name] = ("point", "corner"), points[shown].astype(np.float32)
                coords |= {"point": np.arange(len(shown)), "corner": corners}
            return make_result("probe", variables, coords, settings=settings)

        return analyse

    return lift(model, prepare)
