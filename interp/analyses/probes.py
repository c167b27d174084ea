"""Does the residual stream hold the posterior, or labels of your own?"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor

from mixlens.bars import track
from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.points import at_points, point_numbers, posterior_at, thinned
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, as_batch, describe_data, prompt_numbers
from mixlens.interp.inputs.options import Seed, Sequences, Token
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import Ids, Text, as_list, tokenised
from mixlens.interp.interventions.stream import probe_directions
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.models.forward.backend import Site
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Believing, Mixed, belief_names
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import IGNORE, Batch, Task, require_size, require_task

Labels = Tensor | np.ndarray | Sequence[Any] | Callable[[Tensor], Any]
LabelType = Literal["auto", "classes", "values"]


@dataclass(frozen=True)
class Labelled:
    """`values[selected, column]` at the `chosen` positions. With `classes` they are one-hot."""

    chosen: Bool[Tensor, "batch pos"]
    values: NDArray[np.float64]
    classes: list[str] | None = None

    def digest(self) -> str:
        content = self.chosen.numpy().tobytes() + self.values.tobytes()
        return hashlib.sha256(content).hexdigest()[:16]


def for_each_prompt(function: Callable[[Tensor], Any], batch: Batch) -> list[Any]:
    """A function's output for each prompt. It gets prompts of equal length, and so no padding."""
    lengths, outputs = batch.mask.sum(dim=1), dict[int, Any]()
    for length in lengths.unique():
        rows = (lengths == length).nonzero()[:, 0]
        output = _rows(function(batch.tokens[rows, :length]), len(rows))
        outputs.update(zip(rows.tolist(), output, strict=True))
    return [outputs[row] for row in range(len(batch))]


def _rows(labels: Any, n: int) -> list[Any]:
    sized = hasattr(labels, "__len__") and getattr(labels, "ndim", 1) > 0
    if not sized or isinstance(labels, str | dict | set):
        raise MixlensError(f"labels must be an array or lists, by prompt, not {labels!r:.60}")
    if len(labels) != n:
        raise MixlensError(f"there are {len(labels)} labels or rows of them for {n} prompts")
    return list(as_list(labels))


def read_labels(
    labels: Labels, kind: str, batch: Batch, chosen: Bool[Tensor, "batch pos"], *, aligned: bool
) -> Labelled:
    """`aligned` says that the prompts were given as they stand in `batch`, with any padding."""
    rows = for_each_prompt(labels, batch) if callable(labels) else _rows(labels, len(batch))
    width = batch.mask.shape[1] if aligned else None
    lengths, picked = batch.mask.sum(dim=1).tolist(), []
    for index, (row, length, wanted) in enumerate(zip(rows, lengths, chosen.numpy(), strict=True)):
        array = _array(row, index)
        if len(array) not in (1, length, width) or array.ndim > 2:
            raise MixlensError(
                f"prompt {index} has {length} tokens, and its labels have the shape "
                f"{list(array.shape)}: give labels as [prompt], as [prompt, position] without "
                "padding, or for vectors as [prompt, position or 1, value]"
            )
        places = np.flatnonzero(wanted) if len(array) > 1 else np.zeros(wanted.sum(), dtype=int)
        picked.append(array.reshape(len(array), -1)[places])
    if len({(array.shape[1], array.dtype.kind == "U") for array in picked}) > 1:
        raise MixlensError("the prompts' labels differ in size or type: make them all alike")
    values, places = np.concatenate(picked), chosen.nonzero().numpy()
    if values.dtype.kind == "f":
        for row, position in places[~np.isfinite(values).all(axis=1)][:1]:
            raise MixlensError(
                f"the label of prompt {row} at position {position} is NaN or infinite: write "
                f"{IGNORE} for a position without a label, or leave it out with positions"
            )
    kept = (values != (str(IGNORE) if values.dtype.kind == "U" else IGNORE)).any(axis=1)
    if not kept.any():
        raise MixlensError(f"every label at these positions is {IGNORE}: there is nothing to probe")
    values, chosen = values[kept], chosen.masked_scatter(chosen, torch.from_numpy(kept))
    if kind == "values" or (kind == "auto" and values.dtype.kind == "f"):
        if values.dtype.kind == "U":
            raise MixlensError('labels that are text are classes: leave label_type at "auto"')
        return Labelled(chosen, values.astype(np.float64))
    if values.shape[1] > 1:
        raise MixlensError('a class is a single label: for vectors set label_type to "values"')
    classes, codes = np.unique(values[:, 0], return_inverse=True)
    require_size(f"one-hot labels of {len(classes):,} classes", 8 * len(codes) * len(classes))
    one_hot = codes[:, None] == np.arange(len(classes))
    return Labelled(chosen, one_hot.astype(np.float64), list(map(str, classes)))


def _array(row: Any, index: int) -> NDArray[Any]:
    """One prompt's labels, with at least one dimension."""
    try:
        array = np.atleast_1d(row.tolist() if isinstance(row, Tensor | np.ndarray) else row)
    except (TypeError, ValueError):
        array = np.array([None])
    # Among text, numpy would turn a missing value into the class "nan".
    mixed = array.dtype.kind == "U" and any(x != x for x in np.array(row, dtype=object).flat)
    if array.dtype.kind not in "biufU" or not array.size or mixed:
        raise MixlensError(
            f"the labels of prompt {index} must be numbers or text, not {row!r:.60}: write "
            f"{IGNORE} for a position without a label"
        )
    return array


Target = Literal["auto", "posterior", "belief"]
_RIDGE = 1e-2
_MOST_SHOWN = 4000
_MOST_CORNERS = 12
_FEWEST_OF_A_CLASS = 3
# The positions of a sequence are so alike that more than these would hardly narrow an interval.
_MOST_POINTS, _MOST_TARGETS = 2**17, 2**24


def affordable(
    chosen: Bool[Tensor, "batch pos"], n_targets: int, seed: int
) -> Bool[Tensor, "batch pos"]:
    """The positions of a regression with this many targets at each."""
    return thinned(chosen, min(_MOST_POINTS, _MOST_TARGETS // n_targets), stream(seed, "thinned"))


def _of_the_task(
    task: Task, batch: Batch, chosen: Bool[Tensor, "batch pos"], target: str, seed: int
) -> tuple[str, list[str], Labelled]:
    """Which target it is, the names of its corners, and its values."""
    if target != "posterior" and isinstance(task, Believing):
        n = task.belief(batch.tokens[:1, : int(batch.mask[0].sum())]).shape[-1]
        kind, names, chosen = "belief", belief_names(task, n), affordable(chosen, n, seed)
        values = at_points(lambda tokens, some: task.belief(tokens)[some], batch, chosen, n)
    elif target != "belief" and isinstance(task, Mixed):
        kind, names = "posterior", list(task.component_names)
        chosen = affordable(chosen, len(names), seed)
        values = posterior_at(task, batch, chosen)
    else:
        needed = "belief(tokens)" if target == "belief" else "log_likelihoods(tokens)"
        raise MixlensError(f"this task has no {needed} to take the probe's target from")
    return kind, names, Labelled(chosen, values.double().numpy())


def residual_streams(
    model: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"], *, between: bool = False
) -> Float[Tensor, "depth selected d_model"]:
    """The stream before the first block and after each; with `between`, also before each MLP."""
    caller = Caller(model)
    cfg, sites = caller.backend.cfg, list[Site]()
    for layer in range(cfg.n_layers):
        sites.append(Site("resid_pre", layer))
        if between:
            sites.append(Site("resid_mid", layer))
    sites.append(Site("resid_post", cfg.n_layers - 1))
    require_size("the residual streams to probe", len(sites) * int(chosen.sum()) * cfg.d_model)
    out = torch.empty(len(sites), int(chosen.sum()), cfg.d_model, dtype=torch.float32)
    numbers = point_numbers(chosen)
    for chunk in track(list(caller.chunks(batch, chosen)), "running the model"):
        _, trace = caller.recorded(chunk, sites)
        streams = torch.stack([trace[site][chunk.select] for site in sites]).float().cpu()
        if not streams.sum().isfinite():
            raise MixlensError("the model's residual stream holds NaN or infinity")
        out[:, chunk.take(numbers)] = streams
    return out


def _standardised(features: Float[Tensor, "point d"]) -> tuple[Tensor, Tensor, Tensor]:
    """In float64, with the mean and the scale that were taken out."""
    centred = features.to(torch.float64, copy=True)
    mean = centred.mean(dim=0)
    scale = centred.sub_(mean).square().mean(dim=0).sqrt()
    scale = scale.where(scale > 1e-12 * mean.abs(), 1)  # what is constant stays 0
    return centred.div_(scale), mean, scale


def _ridge(
    features: Float[Tensor, "point d"], values: Float[Tensor, "point k"]
) -> tuple[Float[Tensor, "k d"], Float[Tensor, "k"]]:
    """Directions and intercepts in float64, by ridge regression on the standardised features."""
    x, mean, scale = _standardised(features)
    gram = x.T @ x + _RIDGE * torch.eye(len(mean), dtype=x.dtype)
    directions = torch.linalg.solve(gram, x.T @ values.double()).T / scale
    return directions, values.double().mean(dim=0) - directions @ mean


def _logistic(
    features: Float[Tensor, "point d"], one_hot: Float[Tensor, "point k"]
) -> tuple[Float[Tensor, "k d"], Float[Tensor, "k"]]:
    """As `_ridge`, for the logits of classes."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    x, mean, scale = _standardised(features)
    fit = LogisticRegression(max_iter=1000).fit(x.numpy(), one_hot.argmax(dim=1).numpy())
    weights, intercepts = torch.tensor(fit.coef_), torch.tensor(fit.intercept_)
    if len(weights) == 1:  # for two classes it gives the difference of their logits
        weights, intercepts = (torch.cat([-each, each]) / 2 for each in (weights, intercepts))
    return weights / scale, intercepts - (weights / scale) @ mean


def _shuffled(positions: NDArray[np.intp], rng: np.random.Generator) -> NDArray[np.intp]:
    """For the control, another point at each one's position. Those that are alone trade places.

    None keeps its own target: with ten points at a position, that would leave a fifth of the R².
    """
    pools = np.where(np.bincount(positions)[positions] > 1, positions, -1)
    others = np.empty_like(positions)
    for pool in np.unique(pools):
        places = rng.permutation(np.flatnonzero(pools == pool))
        others[places] = np.roll(places, 1)
    return others


class _Fit(NamedTuple):
    """One probe. For each held-out point, its squared error and whether its class is right."""

    errors: Array
    correct: Array | None
    shown: Array


class _Probe:
    """Half of the sequences fit the probe, and the other half score it.

    Sequences that have the same number in `kinds` fall into the same half.
    """

    def __init__(self, labelled: Labelled, kinds: Int[Tensor, "batch"], seed: int) -> None:
        chosen, values, self.classes = labelled.chosen, labelled.values, labelled.classes
        self._rows, positions = (index.numpy() for index in chosen.nonzero(as_tuple=True))
        self._seed, rng = seed, stream(seed, "probe")
        # Kinds are numbered as they first occur, so that the halves don't depend on the tokens.
        _, first, kind = np.unique(kinds.numpy(), return_index=True, return_inverse=True)
        kind = first.argsort().argsort()[kind]
        self.held_out = (rng.permutation(len(first)) % 2 == 1)[kind][self._rows]
        if min(len(set(kind[self._rows[part]])) for part in (self.held_out, ~self.held_out)) < 2:
            raise MixlensError(
                "a probe needs more sequences that differ: at least two to fit and two to score"
            )
        for name, present in zip(self.classes or (), values.T > 0, strict=False):
            counts = [
                len(set(self._rows[present & half])) for half in (~self.held_out, self.held_out)
            ]
            if min(counts) < _FEWEST_OF_A_CLASS:
                raise MixlensError(
                    f"class {name} is too rare: it is in {counts[0]} fitted and {counts[1]} held-out "
                    f"prompts, and needs {_FEWEST_OF_A_CLASS} of each. Add prompts, merge it with "
                    'another, or for numbers set label_type to "values"'
                )
        self._fitted, self._truth = values[~self.held_out], values[self.held_out]
        if np.ptp(self._truth, axis=0).max() < 1e-9:
            raise MixlensError(
                "the probe's target is the same everywhere: there is nothing to find"
            )
        self._spread = np.square(self._truth - self._truth.mean(axis=0)).sum(axis=1)
        self._shuffled = _shuffled(positions[~self.held_out], rng)

    def distinct_points(self) -> tuple[NDArray[np.intp], Array]:
        """Some held-out points and their targets. Most lie in a few corners, and are shown once."""
        distinct = np.unique(self._truth.round(4), axis=0, return_index=True)[1]
        shown = np.sort(stream(self._seed, "points").permutation(distinct)[:_MOST_SHOWN])
        return shown, self._truth[shown]

    def fits(self, features: Float[Tensor, "point d_model"], shown: NDArray[np.intp]) -> list[_Fit]:
        """The probe and its control, with their predictions at the held-out points `shown`."""
        held_out, fitted = features[self.held_out].double(), features[~self.held_out]
        regress, fits = _ridge if self.classes is None else _logistic, []
        for values in (self._fitted, self._fitted[self._shuffled]):
            direction, intercept = regress(fitted, torch.from_numpy(values))
            outputs, correct = torch.addmm(intercept, held_out, direction.T), None
            predicted = (outputs if self.classes is None else outputs.softmax(dim=1)).numpy()
            if self.classes is not None:
                correct = _correct(predicted, self._truth.argmax(axis=1))
            errors = np.square(predicted - self._truth).sum(axis=1)
            fits.append(_Fit(errors, correct, predicted[shown]))
        return fits

    def direction(self, features: Float[Tensor, "point d_model"]) -> Float[Tensor, "label d_model"]:
        return probe_directions(features[~self.held_out], torch.from_numpy(self._fitted))

    def scores(self, fits: Sequence[_Fit], suffix: str) -> dict[str, Any]:
        """`r2` by depth, and for classes `accuracy`."""
        errors, spread = self._sums([fit.errors for fit in fits]), self._sums([self._spread])
        r2 = bootstrap.estimate(
            lambda counts: 1 - (counts @ errors) / (counts @ spread), len(errors), seed=self._seed
        )
        variables = r2.variables(f"r2{suffix}", ["depth"])
        if correct := [fit.correct for fit in fits if fit.correct is not None]:
            variables |= self._mean(correct).variables(f"accuracy{suffix}", ["depth"])
        return variables

    def majority(self) -> Estimate:
        """The accuracy of always naming the commonest class."""
        return self._mean([_correct(self._fitted.mean(axis=0), self._truth.argmax(axis=1))]).at(0)

    def _sums(self, columns: Sequence[Array]) -> Array:
        """From values at the held-out points to `[sequence, column]`."""
        rows = np.unique(self._rows[self.held_out], return_inverse=True)[1]
        return np.stack([np.bincount(rows, column) for column in columns], axis=1)

    def _mean(self, columns: Sequence[Array]) -> Estimate:
        sizes = self._sums([np.ones(len(self._truth))])
        return bootstrap.mean(self._sums(columns), sizes, seed=self._seed)


def _correct(probabilities: Array, truth: NDArray[np.intp]) -> Array:
    """A tie between m classes, the true one among them, counts as 1/m."""
    best = probabilities == probabilities.max(axis=-1, keepdims=True)
    shares = np.broadcast_to(best / best.sum(axis=-1, keepdims=True), (len(truth), best.shape[-1]))
    return np.asarray(shares[np.arange(len(truth)), truth])


@analysis()
def probe(
    model: Source,
    task: Task | None = None,
    *,
    data: Data | None = None,
    target: Target = "auto",
    labels: Labels | None = None,
    label_type: LabelType = "auto",
    positions: Positions = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = 1000,
    seed: Seed = 0,
) -> xr.Dataset:
    """Read the task's posterior, its belief state or your own labels off the residual stream.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        data: prompts of your own in place of the task's.
        target: the "posterior" over components or the "belief" over hidden states. "auto" is the
            belief where the task has one.
        labels: your own target, in place of `target`: `[prompt]`, which is read at each of
            `positions`; `[prompt, position]`, with -100 for none; or vectors `[prompt, position or
            1, value]`. An array needs its prompts as `data`. A function from tokens `[prompt,
            position]` to such an array doesn't, and gets prompts of equal length.
        label_type: "classes" are fitted by logistic regression, and "values" by ridge regression.
            "auto" takes floats as values, and integers, booleans and text as classes.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all. Past 131,072 positions in all, or fewer with
            over 128 components, a random sample of them is used, and the intervals include its
            error. Labels on prompts of your own are all used.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        n_sequences: how many sequences to sample. Half fit the probe, and half score it.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `r2[depth]` on held-out sequences, where depth counts the blocks passed; `r2_control`, of a
        probe fitted to targets shuffled among sequences; `direction[depth, label, d_model]`, along
        which each component, state, class or column of the labels is read, for `Swap` and `Steer`.
        It is fitted without standardising, which would favour coordinates that hardly vary.
        With up to 12 components or states (the
        corners of the simplex), the target `exact[point, corner]` and the deepest probe's
        `decoded[point, corner]`, at up to 4,000 distinct held-out points. Labels have no points.
        Classes add `accuracy[depth]`, `accuracy_control[depth]` and `accuracy_majority`, of always
        naming the commonest class. Their `r2` is that of the predicted probabilities.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> ml.probe(model, task, positions=":8", n_sequences=20)["r2"].dims
        ('depth',)
        >>> previous = ml.probe(
        ...     model, task, labels=lambda tokens: tokens.roll(1, 1), positions="2:8", n_sequences=60
        ... )
        >>> previous["accuracy"].sel(depth=1).item()
        1.0
    """
    if labels is None and label_type != "auto":
        raise MixlensError("label_type describes labels: give those too, or leave it out")
    if labels is not None and target != "auto":
        raise MixlensError("a probe reads either labels or the task's target: leave one out")
    if labels is not None and not callable(labels) and (data is None or isinstance(data, Task)):
        raise MixlensError(
            "an array of labels needs its prompts: give them as data, or give a function of the "
            "tokens as labels"
        )

    def prepare(own: Task | None) -> Analysis:
        own = getattr(data, "task", None) or own
        source = (
            require_task(task_or_default(task, own)) if data is None else tokenised(data, model)
        )
        batch = as_batch(source, n_sequences=n_sequences, seed=seed, pad_token=pad_token, bos=bos)
        chosen, corners = select(positions, batch.mask), list[str]()
        settings: dict[str, Any] = {"data": describe_data(source, batch)}
        if labels is None:
            used = require_task(task_or_default(task, own))
            kind, corners, labelled = _of_the_task(used, batch, chosen, target, seed)
            settings |= {"task": describe_task(used), "target": kind}
        else:
            # Removing padding or adding a start token shifts the positions of a prompt.
            may_be_padded = pad_token is not None or isinstance(source, Ids)
            aligned = not may_be_padded and not isinstance(source, Text)
            chosen = affordable(chosen, 1, seed) if isinstance(source, Task) else chosen
            labelled = read_labels(labels, label_type, batch, chosen, aligned=aligned)
            settings |= {
                "target": "labels",
                "labels": labelled.digest(),
                "classes": labelled.classes,
            }
        # With copies of a prompt in both halves, a probe could score by memorising their labels.
        kinds = torch.arange(len(batch)) if labels is None else prompt_numbers(batch)
        fitter = _Probe(labelled, kinds, seed)
        names = corners or labelled.classes or [str(i) for i in range(labelled.values.shape[1])]
        chosen, drawn = labelled.chosen, 0 < len(corners) <= _MOST_CORNERS
        shown, exact = fitter.distinct_points() if drawn else (np.arange(0), np.empty(0))
        settings["n_points"] = int(chosen.sum())

        def analyse(predictor: Any) -> xr.Dataset:
            streams = residual_streams(predictor, batch, chosen)
            real, control = zip(*(fitter.fits(depth, shown) for depth in streams), strict=True)
            variables = fitter.scores(real, "") | fitter.scores(control, "_control")
            directions = torch.stack([*map(fitter.direction, streams)]).float().numpy()
            variables["direction"] = ("depth", "label", "d_model"), directions
            coords: dict[str, Any] = {"depth": np.arange(len(streams)), "label": names}
            coords["d_model"] = np.arange(streams.shape[-1])
            if fitter.classes is not None:
                variables |= fitter.majority().variables("accuracy_majority")
            if drawn:
                for name, points in {"exact": exact, "decoded": real[-1].shown}.items():
                    variables[name] = ("point", "corner"), points.astype(np.float32)
                coords |= {"point": np.arange(len(shown)), "corner": corners}
            return make_result("probe", variables, coords, settings=settings)

        return analyse

    return lift(model, prepare)
