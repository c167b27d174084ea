"""The linear paths of a transformer: what heads read of each other, and write to the logits."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from annotated_types import Ge, Le
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError, joined
from mixlens.interp import bootstrap
from mixlens.interp.analyses.decomposition import EPSILON, MIN_R2, Epsilon
from mixlens.interp.analyses.mechanisms import (
    Fit,
    MechanismData,
    Mechanisms,
    named_mechanisms,
    own_prompts,
    require_same_tokens,
    sample_for,
)
from mixlens.interp.bootstrap import LEVEL, Array, Estimate
from mixlens.interp.calling import Caller, Chunk, EditedModel
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, describe_data
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.parts import heads
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.edges import Graph, depth, require_additive
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.interp.scoring import normalised
from mixlens.models.forward.backend import Backend, Site
from mixlens.models.precision import full_precision, widened
from mixlens.seeds import stream
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Task, require_size, require_task


def like(values: Tensor, other: Tensor) -> Tensor:
    """`values.to(other)` in two copies, since one that does both goes wrong on MPS."""
    if values.device.type == "cpu":
        return values.to(other.dtype).to(other.device)
    return values.to(other.device).to(other.dtype)


def centres(norm: Any) -> bool:
    return bool(getattr(norm, "centres", False))


def norm_scale(norm: Any, stream: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape 1"]:
    """What `norm` divides the stream by: 1 where a model has no normalisation."""
    if not hasattr(norm, "eps"):
        return torch.ones_like(stream[..., :1])
    stream = stream - stream.mean(dim=-1, keepdim=True) if centres(norm) else stream
    scale: Tensor = (stream.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt()
    return scale


def folded(
    norm: Any, weight: Float[Tensor, "*shape d_model out"]
) -> tuple[Float[Tensor, "*shape d_model out"], Float[Tensor, "*shape out"]]:
    """W and b such that `norm(x) @ weight` is `x @ W / norm_scale(norm, x) + b`."""
    bias = torch.zeros_like(weight[..., 0, :])
    if hasattr(norm, "b"):
        bias = like(norm.b, weight) @ weight
    if hasattr(norm, "w"):
        weight = like(norm.w, weight)[:, None] * weight
    return weight - weight.mean(dim=-2, keepdim=True) if centres(norm) else weight, bias


def unedited(predictor: Any, what: str) -> Caller:
    """The model, for an analysis of weights, in which an edit of activations wouldn't show."""
    backend = (caller := Caller(predictor)).backend
    if isinstance(predictor, EditedModel):
        raise MixlensError(
            f"{what} are read from the weights, which don't show the edit in {predictor!r:.120}: "
            "give the model without it, which is its attribute `model`, or for an intervention of "
            "training the run's `bare()`"
        )
    if not backend.unmodified:
        raise MixlensError(
            f"{what} are read from the weights, which don't show this model's hooks or changed "
            "code: remove those first"
        )
    require_additive(backend.cfg, what)
    if not all(weight.isfinite().all() for weight in backend.parameters().values()):
        raise MixlensError("the model's weights hold NaN or infinity")
    return caller


@torch.no_grad()
@full_precision()
def direct_terms(
    caller: Caller,
    graph: Graph,
    chunk: Chunk,
    contrasts: Callable[[Tensor], Float[Tensor, "#selected vocab contrast"]],
) -> Float[Tensor, "selected term contrast"]:
    """What goes straight into some weighted sums of the logits, whose weights `contrasts` gives.

    The terms are the graph's sources, each layer's `b_O`, the biases of the final norm and the
    unembedding, and last the total, from the model's own logits. The final norm keeps the scale
    that it has in this pass.
    """
    backend, last = caller.backend, Site("resid_post", graph.cfg.n_layers - 1)
    logits, trace = caller.recorded(chunk, [*graph.writers, last])
    contrast = contrasts(logits)
    total = logits.where(contrast.any(dim=2), 0)[:, None] @ contrast
    resid = trace[last][chunk.select].to(logits.dtype)
    contrast, (norm, W_U, b_U) = like(contrast, resid), backend.unembedding()
    direction, bias = folded(norm, (contrast.mT @ W_U.T.to(resid)).mT)
    terms = resid.new_zeros(len(resid), len(graph.parts) + last.layer + 3, contrast.shape[2])
    for site, rows in graph.writers.items():
        output = trace[site][chunk.select].to(resid)
        if site.kind == "z":
            read = torch.einsum("hed,sdc->shec", backend.W_O(site.layer).to(resid), direction)
            terms[:, rows] = (output[..., None] * read).sum(dim=2)
            terms[:, len(graph.parts) + 1 + site.layer] = (
                backend.b_O(site.layer).to(resid) @ direction
            )
        else:
            terms[:, rows] = output[:, None] @ direction
    terms /= norm_scale(norm, resid)[..., None]
    terms[:, -1] = bias + b_U.to(resid) @ contrast
    return torch.cat([terms.cpu(), total], dim=1)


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
    through MLPs, any norm of queries and keys, and rotary positions, which amounts to a query and a
    key at the same position.

    Args:
        model: a transformer without edits or hooks, or a `Series` or a `Sweep` of them.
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
    backend = unedited(predictor, "composition scores").backend
    cfg, names = backend.cfg, list(map(str, heads(backend.cfg)))
    if cfg.n_layers < 2:
        raise MixlensError("composition needs heads in two layers, and this model has one layer")
    require_size("the baseline's draws", draws * max(cfg.d_head**2, len(names) * cfg.n_heads))
    factors = (_factors(backend, layer, fold_norms) for layer in range(cfg.n_layers))
    written, read = zip(*factors, strict=True)
    # Centring removes one direction of the residual stream.
    width = cfg.d_model - (fold_norms and centres(backend.head_inputs(0).norm))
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


def _factors(backend: Backend, layer: int, fold_norms: bool) -> tuple[Tensor, list[Tensor]]:
    """The directions in which a layer's heads write, and those that their Q, K and V read."""
    norm, W, _ = backend.head_inputs(layer)
    q, k, v, o = (weight.cpu().double() for weight in (W["Q"], W["K"], W["V"], backend.W_O(layer)))
    if fold_norms:
        q, k, v = (folded(norm, weight)[0] for weight in (q, k, v))
        o = o - o.mean(dim=2, keepdim=True) if centres(norm) else o
    return _reduced(v, o), [_reduced(k, q.mT), _reduced(q, k.mT), _reduced(o.mT, v.mT)]


def _reduced(
    left: Float[Tensor, "head d_model d_head"], right: Float[Tensor, "head d_head d_model"]
) -> Float[Tensor, "head rank d_model"]:
    """`left @ right` scaled to norm 1, without its left singular vectors, which change no score."""
    product: Tensor = torch.linalg.qr(left).R @ right
    return product / torch.linalg.matrix_norm(product, keepdim=True)  # type: ignore[no-any-return]


# A mechanism is collinear when the others explain this share of it: a variance inflation of 10.
_COLLINEAR = 0.9
_SINGULAR = 1e-9
_ROUNDING = 1e-3


@analysis()
def decompose_logits(
    model: Source,
    task: Task | None = None,
    data: Data | None = None,
    *,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    epsilon: Epsilon = EPSILON,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Fit what each part writes straight into the logits as a sum of the mechanisms' logits.

    The parts are the embedding, each head, each MLP and the biases. The final norm keeps the scale
    that it has in the model's own pass, so their logits add up to the model's. Each part's centred
    logits are fitted by ordinary least squares, which is linear, so the coefficients add up too.
    Unlike the weights of `decompose` they may be negative and needn't sum to 1: a model that is
    BICL at half its temperature has the coefficient 2. A part that acts only through later parts
    gets 0 here, and `attribute` finds it.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        data: the prompts to fit on, in place of the task's own.
        mechanisms: the candidate algorithms: names of the task's, predictors by name, or a function
            from a run's task to those. By default all of the task's.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        epsilon: the floor under the mechanisms' probabilities. The model's logits have none.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `coefficient[part, mechanism]`, which sums over parts to `total[mechanism]`, the fit to the
        model's own logits. `cumulative[depth, mechanism]` is that of the residual stream after
        "embed", "attn0", "mlp0" and so on, and ends with the total at "logits". `r2` is the whole
        fit's, and `unexplained[part]` sums to 1 − `r2`: it is the inner product of a part's
        remainder with the whole remainder, as a share of the squared logits. `size[part]` and
        `remainder[part]` are the root mean square of a part's logits and of what its fit leaves.
        All have 95% intervals over sequences. `overlap[mechanism]` is the share of a mechanism that
        the others explain.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4)
        >>> fit = ml.decompose_logits(model, task, n_sequences=20)
        >>> fit["coefficient"].sel(mechanism="BICL").idxmax("part").item()
        'mlp1'
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_task(task_or_default(task, getattr(data, "task", None) or own))
        if epsilon >= 1 / len(used.scored_tokens):
            raise MixlensError(f"epsilon can't be {epsilon!r}: choose a floor such as {EPSILON}")
        predictors, source = named_mechanisms(used, mechanisms), used if data is None else data
        if isinstance(source, Task):
            require_same_tokens(source.scored_tokens, used)
            batch = sample_for(predictors, source, n_sequences, seed)
        else:
            batch = own_prompts(source, used)
        outputs = MechanismData.of_sample(predictors, used, batch, positions)
        fit = Fit(outputs, outputs.output.spaces[0], epsilon)
        settings: dict[str, Any] = {
            "task": describe_task(used),
            "data": describe_data(source, batch),
        }
        settings["mechanisms"] = list(predictors)
        return partial(_decomposed, fit, list(predictors), settings, seed)

    return lift(model, prepare)


def _decomposed(
    fit: Fit, names: list[str], settings: dict[str, Any], seed: int, predictor: Any
) -> xr.Dataset:
    graph = Graph(Caller(predictor).backend.cfg)
    require_additive(graph.cfg, "direct attributions")
    parts, depths, sums = _sums_of_terms(graph)
    entries = fit.data.counted.sum(dim=1).numpy() * fit.data.outputs.shape[-1]
    # The uniform mechanism comes last, and its centred logits are 0.
    by_sequence = [fit.gram[:, :-1, :-1], *_moments(predictor, graph, fit, sums), entries]
    by_sequence = [array[entries > 0].astype(np.float64) for array in by_sequence]

    def solve(counts: Array) -> Array:
        """`[resample, sum, mechanism + 3]`: coefficients, then unexplained, size and remainder."""
        gram, cross, norm, shared, n = (np.tensordot(counts, x, axes=1) for x in by_sequence)
        coefficients = cross @ np.linalg.pinv(gram, _SINGULAR, hermitian=True)
        left = (norm - (coefficients * cross).sum(axis=2)).clip(min=0)
        common = shared - (coefficients * cross[:, -1:]).sum(axis=2)
        unexplained = common / norm[:, -1:].clip(min=1e-300)
        return np.dstack([coefficients, unexplained, *np.sqrt(np.stack([norm, left]) / n[:, None])])

    solved, k = bootstrap.estimate(solve, len(by_sequence[0]), seed=seed), len(names)
    overlap = _overlaps(by_sequence[0].sum(axis=0))
    for end in (solved.low, solved.high):
        end[:, np.flatnonzero(overlap > 1 - 1e3 * _SINGULAR)] = np.nan
    of_parts, of_depths = solved.at(np.s_[: len(parts)]), solved.at(np.s_[len(parts) : -1])
    left = solved.at((-1, k))
    r2 = bootstrap.Estimate(1 - left.value, 1 - left.high, 1 - left.low)
    variables = of_parts.at(np.s_[:, :k]).variables("coefficient", ["part", "mechanism"])
    variables |= of_depths.at(np.s_[:, :k]).variables("cumulative", ["depth", "mechanism"])
    variables |= solved.at(np.s_[-1, :k]).variables("total", ["mechanism"]) | r2.variables("r2")
    for column, name in enumerate(["unexplained", "size", "remainder"], start=k):
        variables |= of_parts.at(np.s_[:, column]).variables(name, ["part"])
    variables["overlap"] = "mechanism", overlap
    warnings = []
    collinear = [name for name, share in zip(names, overlap, strict=True) if share > _COLLINEAR]
    if collinear:
        warnings.append(
            f"{len(collinear)} of the {k} mechanisms ({joined(collinear)}) are each over "
            f"{_COLLINEAR:.0%} a combination of the others on this data, so their coefficients can "
            "trade off: read them together, or fit fewer mechanisms"
        )
    if r2.value < MIN_R2:
        warnings.append(
            f"the mechanisms are a poor fit to the logits (R² is below {MIN_R2}), so don't rely on "
            "their coefficients: the unexplained share of each part shows which parts write the rest"
        )
    coords = {"part": parts, "depth": depths, "mechanism": names}
    return make_result("decompose_logits", variables, coords, settings=settings, warnings=warnings)


def _sums_of_terms(graph: Graph) -> tuple[list[str], list[str], Array]:
    """The parts, the depths, and which of `direct_terms` make up each of those and then the total."""
    layers = range(graph.cfg.n_layers)
    written = np.array([-1, *map(depth, graph.parts), *(2 * i for i in layers), 2 * len(layers)])
    stages = {"embed": -1}
    stages |= {str(p) if p.head is None else f"attn{p.layer}": depth(p) for p in graph.parts}
    stages["logits"] = written[-1]
    parts = ["embed", *map(str, graph.parts), "bias"]
    part_of = np.arange(len(written)).clip(max=len(parts) - 1)
    rows = [part_of == part for part in range(len(parts))] + [written <= d for d in stages.values()]
    sums = np.pad(np.array(rows, dtype=np.float64), (0, 1))
    sums[-1, -1] = 1
    return parts, list(stages), sums


def _moments(predictor: Any, graph: Graph, fit: Fit, sums: Array) -> list[Array]:
    """For each sequence and each sum y of terms: y·x for each mechanism x, y·y, and y·total."""
    data, cfg, scored = fit.data, graph.cfg, fit.data.batch.scored_tokens or ()
    floats = len(scored) * (cfg.n_heads * cfg.d_head + 6 * len(sums))
    caller = Caller(predictor, floats_per_token=floats)
    rounding = max(_ROUNDING, 8 * torch.finfo(widened(cfg.dtype)).eps)

    def centring(logits: torch.Tensor) -> torch.Tensor:
        normalised(logits, data.batch)  # refuses NaN, and a model of another vocabulary
        picks = F.one_hot(torch.tensor(scored), logits.shape[1]).to(logits)
        return (picks if data.output.real else picks - picks.mean(dim=0)).T[None]

    design = fit.design[:, :-1].unflatten(2, (-1, len(scored)))
    column = data.chosen.any(dim=0).cumsum(dim=0) - 1
    moments = torch.zeros(len(design), len(sums), design.shape[1] + 2, dtype=torch.float64)
    for chunk in caller.chunks(data.batch, data.chosen):
        terms = direct_terms(caller, graph, chunk, centring).double()
        if (
            not (terms[:, :-1].sum(dim=1) - terms[:, -1]).abs().max()
            <= rounding * terms.abs().max()
        ):
            name = "this model" if predictor is caller.model else f"{predictor!r:.120}"
            raise MixlensError(
                f"the parts of {name} don't add up to its logits, since an edit of the residual "
                "stream, a hook or a cap changes them: use decompose"
            )
        (rows, places), y = chunk.places(), torch.from_numpy(sums) @ terms
        products = [
            y @ design[rows, :, column[places]].double().mT,
            y.square().sum(dim=2, keepdim=True),
        ]
        moments.index_add_(0, rows, torch.cat([*products, y @ y[:, -1:].mT], dim=2))
    return [moments[..., :-2].numpy(), moments[..., -2].numpy(), moments[..., -1].numpy()]


def _overlaps(gram: Array) -> Array:
    """The R² of each mechanism on the others. That of one which is always uniform is 1."""
    shares = np.ones(len(gram))
    for own in np.flatnonzero(gram.diagonal() > _SINGULAR * gram.max()):
        others = np.arange(len(gram)) != own
        inverse = np.linalg.pinv(gram[others][:, others], _SINGULAR)
        shares[own] = gram[own, others] @ inverse @ gram[others, own] / gram[own, own]
    return shares
