"""Where heads attend: chance-corrected pattern scores, distances and maps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.bars import track
from mixlens.errors import MixlensError, first_line, require_choice
from mixlens.interp import bootstrap
from mixlens.interp.analyses.loss import load_prompts
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, as_batch, describe_data
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, Sequences, Token
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import Text, tokenised
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.models.forward.backend import Site, heads_in
from mixlens.models.forward.patterns import (
    Keys,
    distances,
    duplicate_token,
    induction,
    previous_token,
)
from mixlens.models.precision import full_precision
from mixlens.signatures import Count
from mixlens.tasks.capabilities import symbols_of
from mixlens.tasks.task import Batch, Task, require_discrete

Pattern = Keys
PatternName = Literal["previous_token", "induction", "duplicate_token", "current_token"]
Patterns = Mapping[str, Pattern] | Sequence[PatternName] | PatternName | None

_BLOCK_ELEMENTS = 2**17
_ROOM_FOR_PATTERNS = 1  # any number above 0 makes a caller allow for them

PATTERNS: dict[str, Pattern] = {
    "previous_token": previous_token,
    "induction": induction,
    "duplicate_token": duplicate_token,
    "current_token": lambda tokens: distances(tokens) == 0,
}


def named_patterns(patterns: Patterns | Sequence[str]) -> Mapping[str, Pattern]:
    if isinstance(patterns, Mapping):
        return patterns
    names: Iterable[str] = [patterns] if isinstance(patterns, str) else patterns or PATTERNS
    for name in names:
        require_choice("a pattern", name, PATTERNS)
    return {name: PATTERNS[name] for name in names}


def patterns_on(
    batch: Batch, named: Mapping[str, Pattern], asked: bool = True
) -> Mapping[str, Pattern]:
    """Real tokens never recur, so the patterns that look for that are left out, or refused."""
    of_repeats = [name for name, each in named.items() if each in (induction, duplicate_token)]
    if batch.tokens.ndim == 2:
        return named
    for name in of_repeats if asked else ():
        require_discrete(f"the pattern {name}", batch, "use previous_token, or one of your own")
    return {name: each for name, each in named.items() if name not in of_repeats}


def _read_attention(
    caller: Caller, chunk: Chunk, reduce: Callable[[Float[Tensor, "batch head query key"]], Tensor]
) -> Float[Tensor, "layer head *more"]:
    """`reduce` each layer's attention to `[head, ...]` as it is computed, so that none is kept.

    Heads that a layer doesn't have are NaN.
    """
    cfg, reduced = caller.backend.cfg, dict[int, Tensor]()

    def read(layer: int, pattern: Tensor) -> Tensor:
        reduced[layer] = reduce(pattern.float())
        return pattern

    layers = [layer for layer in range(cfg.n_layers) if heads_in(cfg, layer)]
    caller(chunk, {Site("pattern", layer): partial(read, layer) for layer in layers})
    out = torch.full((cfg.n_layers, cfg.n_heads, *reduced[layers[0]].shape[1:]), torch.nan)
    for layer, values in reduced.items():
        if values.isnan().any():
            raise MixlensError("the model's attention holds NaN")
        out[layer, : len(values)] = values.cpu()
    return out


def _symbols(task: Task | None, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    if tokens.ndim == 3:
        return tokens
    symbols = symbols_of(task, tokens)[0]
    return F.pad(symbols, (tokens.shape[1] - symbols.shape[1], 0), value=-1)


def _custom_mask(
    name: str, pattern: Pattern, batch: Batch, chunk: Chunk, task: Task | None
) -> Bool[Tensor, "batch query key"]:
    """A chunk may be cut short or padded, but a user's pattern sees each prompt as it is."""
    size = chunk.tokens.shape[1]
    masks = torch.zeros(len(chunk.rows), size, size, dtype=torch.bool)
    for length in chunk.lengths.unique().tolist():
        group = (chunk.lengths == length).nonzero()[:, 0]
        group = group[chunk.rows[group].argsort()]
        shape, shown = [len(group), length, length], min(size, length)
        rule = (
            f"the pattern {name!r} must map tokens {shape[:2]} to a mask {shape} of true and false"
        )
        try:
            mask = torch.as_tensor(
                pattern(_symbols(task, batch.tokens[chunk.rows[group], :length]))
            )
        except Exception as error:
            raise MixlensError(f"{rule}, but it failed: {first_line(error)}") from error
        sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
        # Two dimensions are [query, key]. The tokens' own shape must not pass for that.
        fits = mask.ndim == 3 or list(mask.shape) == shape[1:]
        if not fits or any(given not in (1, wanted) for given, wanted in sizes):
            raise MixlensError(f"{rule}, but it returned the shape {list(mask.shape)}")
        if ((mask != 0) & (mask != 1)).any():
            raise MixlensError(f"{rule}, but it returned other values")
        masks[group, :shown, :shown] = mask.cpu().bool().expand(shape)[:, :shown, :shown]
    return masks


@dataclass(frozen=True)
class _Keys:
    """The patterns' keys on one chunk, and after them each key's distance from its query.

    As floats these are large, so they are made for one of the `blocks` of queries at a time.
    """

    masks: list[Bool[Tensor, "#batch query key"]]
    selected: Bool[Tensor, "batch query"]
    blocks: Sequence[slice]
    causal: bool

    def totals(
        self, attention: Float[Tensor, "batch head query key"]
    ) -> Float[Tensor, "head batch pattern+1"]:
        """The attention on each pattern's keys, summed over the selected queries."""
        products = (
            attention[:, :, queries].flatten(2) @ self._of(queries, attention.device).flatten(2).mT
            for queries in self.blocks
        )
        return torch.stack(list(products)).sum(dim=0).transpose(0, 1)

    def chance_and_queries(self) -> Float[Tensor, "2 batch pattern+1"]:
        """What uniform attention puts on each pattern's keys, and how many queries have any."""
        counts = torch.cat([self._of(queries, "cpu").sum(dim=-1) for queries in self.blocks], dim=2)
        length = self.selected.shape[1]
        visible = torch.arange(self.blocks[0].start, length) + 1 if self.causal else length
        chance, counted = (counts / visible).sum(dim=2), (counts > 0).sum(dim=2).float()
        # The distance isn't corrected for chance.
        chance[:, -1], counted[:, -1] = 0, self.selected.sum(dim=1)
        return torch.stack([chance, counted])

    def _of(
        self, queries: slice, device: torch.device | str
    ) -> Float[Tensor, "batch pattern+1 query key"]:
        rows, length = self.selected.shape
        behind = torch.arange(float(length))[queries, None] - torch.arange(float(length))
        keys = torch.empty(rows, len(self.masks) + 1, *behind.shape)
        for index, mask in enumerate(self.masks):
            keys[:, index] = mask[:, queries]
        keys[:, -1] = behind.abs()
        keys *= self.selected[:, None, queries, None].float()
        return (keys.mul_((behind >= 0).float()) if self.causal else keys).to(device)


@full_precision()
def pattern_sums(
    predictor: Any,
    batch: Batch,
    chosen: Bool[Tensor, "batch pos"],
    patterns: Mapping[str, Pattern],
    task: Task | None = None,
) -> tuple[Float[Tensor, "batch pattern+1 layer head"], Float[Tensor, "batch pattern+1"]]:
    """For each prompt, the numerator and denominator of each score; the last is the distance.

    Patterns see a task's symbols, so that transition tokens count as the states they arrive at.
    """
    caller = Caller(predictor, floats_per_token=_ROOM_FOR_PATTERNS)
    cfg = caller.backend.cfg
    sums = torch.zeros(len(batch), len(patterns) + 1, cfg.n_layers, cfg.n_heads)
    sizes = torch.zeros(sums.shape[:2])
    for chunk in track(list(caller.chunks(batch, chosen)), "reading attention"):
        symbols = _symbols(task, chunk.tokens)
        masks = [
            each(symbols)
            if each in PATTERNS.values()
            else _custom_mask(name, each, batch, chunk, task)
            for name, each in patterns.items()
        ]
        first, size = (
            int(chunk.select.any(dim=0).nonzero()[0]),
            1 + _BLOCK_ELEMENTS // chunk.select.numel(),
        )
        blocks = [slice(at, at + size) for at in range(first, chunk.select.shape[1], size)]
        keys = _Keys(masks, chunk.select, blocks, causal=cfg.attention_dir == "causal")
        totals = _read_attention(caller, chunk, keys.totals).permute(2, 3, 0, 1)
        chance, counted = keys.chance_and_queries()
        sums[chunk.rows], sizes[chunk.rows] = totals - chance[..., None, None], counted - chance
    return sums, sizes


@analysis()
def pattern_scores(
    model: Source,
    data: Data | None = None,
    *,
    patterns: Patterns = None,
    positions: Positions = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = 100,
    seed: Seed = 0,
) -> xr.Dataset:
    """How closely each head follows each attention pattern, and how far back it looks.

    score = (attention on the pattern's keys − chance) / (1 − chance), where chance is what uniform
    attention puts there. So uniform attention scores 0 and a perfect head 1.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        patterns: some of "previous_token", "induction", "duplicate_token" and "current_token", or
            by name functions from tokens `[batch, pos]` to a mask `[batch, query, key]`. A function
            gets whole prompts without padding, a few of equal length at a time. Where a task
            encodes its symbols, as with transition tokens, it gets the symbols. Real-valued tokens
            never recur, so they have no "induction" and no "duplicate_token".
        positions: the queries that are scored, such as "9:13", -1 or "50%:". By default all.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `score[pattern, layer, head]`, and the attention-weighted `distance[layer, head]` in tokens.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> scores = ml.pattern_scores(model, task, positions=":16", n_sequences=8)["score"]
        >>> bool(scores.sel(pattern="previous_token", layer=0).max() > 0.9)
        True
    """
    named = named_patterns(patterns)

    def prepare(own: Task | None) -> Analysis:
        batch, settings = load_prompts(
            data, model, own, n_sequences=n_sequences, seed=seed, pad_token=pad_token, bos=bos
        )
        chosen, used = select(positions, batch.mask), patterns_on(batch, named, bool(patterns))

        def analyse(predictor: Any) -> xr.Dataset:
            sums, sizes = pattern_sums(predictor, batch, chosen, used, batch.task)
            means = bootstrap.mean(sums, sizes, seed=seed)
            variables = means.at(np.s_[:-1]).variables("score", ["pattern", "layer", "head"])
            variables |= means.at(-1).variables("distance", ["layer", "head"])
            layers, heads = map(np.arange, means.value.shape[1:])
            coords = {"pattern": list(used), "layer": layers, "head": heads}
            return make_result("pattern_scores", variables, coords, settings=settings)

        return analyse

    return lift(model, prepare)


def _mean_attention(
    predictor: Any, batch: Batch, size: int
) -> Float[Tensor, "layer head query key"]:
    """At the first `size` positions. Each query is averaged over the prompts that reach it."""
    chosen, total = select(slice(size), batch.mask), torch.zeros(())
    caller = Caller(predictor, floats_per_token=_ROOM_FOR_PATTERNS)

    def summed(selected: Bool[Tensor, "batch query"], attention: Tensor) -> Tensor:
        return attention.where(selected.to(attention.device)[:, None, :, None], 0).sum(dim=0)

    for chunk in caller.chunks(batch, chosen):
        sums = _read_attention(caller, chunk, partial(summed, chunk.select))
        total = total + F.pad(sums, (0, size - sums.shape[-1]) * 2)
    return total / F.pad(chosen.sum(dim=0), (0, size - chosen.shape[1]))[:, None]


def _words(data: Any, task: Task | None, batch: Batch, size: int) -> list[str]:
    """The first `size` tokens as words, with "" where prompts differ. Empty if tokens have no names."""
    names = dict(enumerate(getattr(task, "token_names", ())))
    if batch.tokens.ndim == 3 or not (names or isinstance(data, Text)):
        return []
    words = [""] * size
    for position in range(min(size, batch.tokens.shape[1])):
        tokens = batch.tokens[batch.mask[:, position], position].unique().tolist()
        if len(tokens) == 1:
            decoded = isinstance(data, Text) and data.language.tokenizer.decode(tokens)
            words[position] = decoded or str(names.get(tokens[0], tokens[0]))
    return words


@analysis()
def attention_maps(
    model: Source,
    data: Data | None = None,
    *,
    length: Count = 24,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Each head's attention weights on the start of one prompt, and their mean over several.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        length: how many tokens are shown, or all of the first prompt's if it is shorter.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        n_sequences: with more than one, also average over this many prompts: a task's, or the first
            of yours.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `attention[layer, head, query, key]` on the first prompt, whose tokens, if discrete, are
        `token[query]`. `word[query]` spells them, for text and for a task with `token_names`.
        With several sequences `mean_attention[layer, head, query, key]`, in which each query is
        averaged over the prompts that reach it, and `shared_word[query]`, which is empty
        where those prompts differ. Padding is in no mean.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> maps = ml.attention_maps(model, task, length=6, n_sequences=4)
        >>> maps["mean_attention"].sel(layer=0, head=0).shape
        (6, 6)
    """

    def prepare(own: Task | None) -> Analysis:
        source = task_or_default(tokenised(data, model), own, "data")
        prompts = partial(as_batch, source, seed=seed, pad_token=pad_token, bos=bos)
        first = prompts(n_sequences=1)[:1]
        batches, settings = {"attention": first}, {"data": describe_data(source, first)}
        if n_sequences > 1:
            several = prompts(n_sequences=n_sequences)[:n_sequences]
            batches["mean_attention"] = several
            settings["mean_data"] = describe_data(source, several)
        size, dims = min(length, int(first.mask.sum())), ("layer", "head", "query", "key")
        words = _words(source, first.task or own, first, size)
        labels = {"word": ("query", words)} if words else {}
        if words and n_sequences > 1:
            labels["shared_word"] = "query", _words(source, first.task or own, several, size)

        def analyse(predictor: Any) -> xr.Dataset:
            maps = {name: _mean_attention(predictor, b, size) for name, b in batches.items()}
            variables: dict[str, Any] = {name: (dims, m.numpy()) for name, m in maps.items()}
            if first.tokens.ndim == 2:
                variables["token"] = "query", first.tokens[0, :size].numpy()
            variables |= labels
            coords = dict(zip(dims, map(np.arange, maps["attention"].shape), strict=True))
            return make_result("attention_maps", variables, coords, settings=settings)

        return analyse

    return lift(model, prepare)
