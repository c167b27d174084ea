"""A head's QK and OV circuits as tables over tokens."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.linear_paths import folded, norm_scale, unedited
from mixlens.interp.analyses.loss import load_prompts
from mixlens.interp.calling import Chunk
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs import parts
from mixlens.interp.inputs.batches import Data, whole_numbers
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.inputs.parts import Part
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.models.forward.backend import Edits, Site, StopPass, stopping
from mixlens.models.forward.modules.hooks import keeping
from mixlens.models.forward.modules.probing import close
from mixlens.models.forward.patterns import chained
from mixlens.models.precision import widened
from mixlens.signatures import NonNegative
from mixlens.tasks.task import Batch, Task, require_discrete, require_size

Role = Literal["query", "key", "alone"]
"""Which token indexes a stream: its own, the one passed on by `through`, or its own without those."""

Passed = Mapping[Part, Float[Tensor, "token d_head"]]
"""For each head of `through`, its value for each token that it may pass on."""

MAX_ENTRIES = 2**24
_TOKENS_IN_A_PASS = 2**11


class _Paths:
    """The paths from some tokens into a model's heads. `qk_table` describes the options."""

    def __init__(
        self,
        predictor: Any,
        batch: Batch,
        *,
        heads: str | Sequence[str] | None,
        vocabulary: Sequence[int] | None,
        through: str | Sequence[str] | None,
        back: int,
        mlps: bool,
        position: int | None,
    ) -> None:
        self._caller = unedited(predictor, "QK and OV tables")
        self.backend = self._caller.backend
        self.cfg = cfg = self.backend.cfg
        self.batch, self.back, self.mlps = batch, back, mlps and not cfg.attn_only
        if cfg.d_vocab is None:
            raise MixlensError("QK and OV tables need tokens that an nn.Embedding looks up")
        self.through = [] if through is None else _heads("through", through, cfg)
        later = [h for h in parts.heads(cfg) if all(h.layer > e.layer for e in self.through)]
        self.heads = later if heads is None else _heads("heads", heads, cfg)
        if not later or not set(self.heads) <= set(later):
            raise MixlensError(
                f"through has {self.through[-1]}, which only heads of later layers can read: name "
                "an earlier head there, or later ones in heads"
            )
        self.tokens = _tokens("vocabulary", vocabulary, cfg.d_vocab)
        self.position = int(batch.mask.sum(dim=1).max()) - 1 if position is None else position
        self.unembedding, self.scales = self.backend.unembedding(), torch.ones(0)
        self.means, self.scoring = dict[int, Tensor](), dict[int, Tensor]()
        self._streams: dict[tuple[int, Role], dict[int, Tensor]] = {}
        self._inputs = lru_cache(maxsize=4)(self.backend.head_inputs)
        self.norms = [self._inputs(layer).norm for layer in range(cfg.n_layers)]

    def measure(self, entries: int, places: Sequence[int]) -> None:
        """Check the table's size, its keys' positions and its heads, and measure scales and means."""
        cfg = self.cfg
        if (entries := entries * len(self.heads) * len(self.tokens)) > MAX_ENTRIES:
            raise MixlensError(
                f"the tables would have {entries:,} entries, past the limit of {MAX_ENTRIES:,}: "
                "choose some tokens with vocabulary, or fewer heads"
            )
        keys = places
        if self.mlps and self.through:
            width = cfg.d_mlp or 4 * cfg.d_model
            require_size("the MLPs on every pair in vocabulary", 8 * len(self.tokens) ** 2 * width)
            places = [*places, self.position]
        earlier = [place - self.back for place in places if self.through]
        for place in (self.position, *places, *earlier):
            if not 0 <= place < cfg.n_ctx:
                raise MixlensError(
                    f"this puts a token at position {place}, but the model has positions 0 to "
                    f"{cfg.n_ctx - 1}: change position, offsets or back"
                )
        for layer in sorted({head.layer for head in (*self.through, *self.heads)}):
            own = keys if any(head.layer == layer for head in self.heads) else [self.position]
            self.scoring[layer] = _exact(self.backend.score_matrices(layer, self.position, own))
        norms = {Site("resid_pre", layer): norm for layer, norm in enumerate(self.norms)}
        norms[Site("resid_post", cfg.n_layers - 1)] = self.unembedding.norm
        outputs = [Site("z", layer) for layer in range(cfg.n_layers) if self.mlps]
        scales, count = [], int(self.batch.mask.sum())
        for chunk, trace in self._caller.activations(self.batch, [*norms, *outputs]):
            real = {site: values.cpu()[chunk.mask].float() for site, values in trace.items()}
            scales.append(torch.cat([norm_scale(n, real[site]) for site, n in norms.items()], 1))
            for site in outputs:
                share = _exact(real[site].sum(dim=0)) / count
                self.means[site.layer] = self.means.get(site.layer, 0) + share
        # A median, since the first position often has a huge norm.
        self.scales = torch.cat(scales).median(dim=0).values.double()

    def stream(self, layer: int, place: int, role: Role) -> Float[Tensor, "token d_model"]:
        """The residual stream that a layer reads at a position, divided by its norm's scale."""
        through = self.through if role == "key" or (role == "query" and self.mlps) else []
        streams = self._streams.setdefault((place, role if through else "alone"), {})
        if layer not in streams:
            passed = {head: self.read(head, "V", place - self.back, "alone") for head in through}
            if self.mlps:
                streams |= self._with_mlps(place, passed, role)
            else:
                streams[layer] = self._without_mlps(layer, place, passed)
        return streams[layer]

    def _without_mlps(self, layer: int, place: int, passed: Passed) -> Tensor:
        stream = _exact(self.backend.W_pos(place)) if passed else self._embedded(place)
        stream = stream + sum(_exact(self.backend.b_O(index)) for index in range(layer))
        stream = stream + sum(self.written(head, values) for head, values in passed.items())
        return stream / (self.scales[layer] if layer else norm_scale(self.norms[0], stream))

    def _with_mlps(self, place: int, passed: Passed, role: Role) -> dict[int, Tensor]:
        """By layer, from the model's own pass. All heads' outputs are fixed, so a token is a prompt.

        With `passed`, each pair of tokens is one, and the other token of the pair is averaged out.
        """
        embedded, n = self._embedded(place), len(self.tokens)
        readers = self.through if self.through and not passed else self.heads
        means = {head.layer: torch.zeros_like(embedded) for head in readers}
        for pairs in torch.arange(n * n if passed else n).split(_TOKENS_IN_A_PASS):
            own, other = pairs % n, pairs // n
            values = {Site("resid_pre", 0): embedded[own]}
            for index in range(max(means)):
                values[Site("z", index)] = self.means[index].repeat(len(pairs), 1, 1)
            for head, of_tokens in passed.items():
                values[head.site][:, head.head] = of_tokens[other]
            edits = {site: partial(_replaced, new) for site, new in values.items()}
            streams = self._before(sorted(means), torch.tensor(self.tokens)[own, None], edits)
            for layer, stream in streams.items():
                normed = stream[:, 0] / norm_scale(self.norms[layer], stream[:, 0])
                rows = other if passed and role == "key" else own
                means[layer].index_add_(0, rows, normed, alpha=1 / n if passed else 1)
        return means

    def _before(
        self, layers: Sequence[int], tokens: Int[Tensor, "batch pos"], edits: Edits | None = None
    ) -> dict[int, Float[Tensor, "batch pos d_model"]]:
        """The residual stream before each of these layers. The pass stops at the last."""
        streams: list[Tensor] = []
        readers = {Site("resid_pre", layer): keeping(streams) for layer in layers}
        readers[Site("resid_pre", layers[-1])] = stopping(streams)
        with suppress(StopPass):
            self._caller(Chunk.whole(tokens), chained(edits or {}, readers))
        return dict(zip(layers, map(_exact, streams), strict=True))

    def _embedded(self, place: int) -> Float[Tensor, "token d_model"]:
        """The stream before layer 0."""
        first = self._before([0], torch.tensor(self.tokens)[:, None])[0][:, 0]
        embedded = first - _exact(self.backend.W_pos(0)) + _exact(self.backend.W_pos(place))
        own = self._before([0], torch.full((1, place + 1), self.tokens[-1]))[0][0, place]
        if not close(embedded[-1], own, widened(self.cfg.dtype)):
            raise MixlensError(
                "QK and OV tables need an embedding that is a token's plus its position's, and this "
                "model's isn't: measure its heads with attention_maps and logit_attribution"
            )
        return embedded

    def read(
        self, head: Part, letter: str, place: int, role: Role
    ) -> Float[Tensor, "token d_head"]:
        """A head's query, key or value at a position, before any rotation."""
        stream, (norm, W, b) = self.stream(head.layer, place, role), self._inputs(head.layer)
        weight, bias = folded(norm, _exact(W[letter][head.head]))
        return stream @ weight + bias + _exact(b[letter][head.head])

    def written(
        self, head: Part, values: Float[Tensor, "token d_head"]
    ) -> Float[Tensor, "token d_model"]:
        """What a head writes when it attends wholly to one position."""
        return values @ _exact(self.backend.W_O(head.layer)[head.head])


def _replaced(new: Tensor, old: Tensor) -> Tensor:
    return new.to(old.dtype).to(old.device).reshape(old.shape)


def _exact(values: Tensor) -> Tensor:
    return values.detach().cpu().double()


def _heads(name: str, spec: Any, cfg: Any) -> list[Part]:
    chosen = sorted(parts.resolve(spec, cfg))
    if not chosen or any(part.head is None for part in chosen):
        raise MixlensError(f'{name} can\'t be {spec!r}: name attention heads, such as "0.1"')
    return chosen


def _distinct(name: str, values: Any) -> list[int]:
    if isinstance(values, str | set) or np.ndim(np.array(values, dtype=object)) > 1:
        raise MixlensError(f"{name} must be a list of whole numbers, not {values!r:.60}")
    numbers: list[int] = whole_numbers(np.atleast_1d(values), name, ndim=1).tolist()
    if not numbers or len(set(numbers)) < len(numbers):
        raise MixlensError(f"{name} is empty or repeats a number: give each once")
    return numbers


def _tokens(name: str, chosen: Any, size: int) -> list[int]:
    tokens = list(range(size)) if chosen is None else _distinct(name, chosen)
    for token in tokens:
        if not 0 <= token < size:
            raise MixlensError(f"{name} has {token}, but the model has tokens 0 to {size - 1}")
    return tokens


def _tabulated(
    name: str,
    model: Source,
    data: Data | None,
    paths_in: Callable[[Any, Batch], _Paths],
    table: Callable[[_Paths], xr.DataArray],
    n_sequences: int,
    seed: int,
) -> xr.Dataset:
    def prepare(own: Task | None) -> Analysis:
        batch, settings = load_prompts(data, model, own, n_sequences=n_sequences, seed=seed)
        require_discrete(name, batch, "use attention_maps or decompose_logits")

        @torch.no_grad()
        def analyse(predictor: Any) -> xr.Dataset:
            paths = paths_in(predictor, batch)
            values = table(paths)
            variables = {str(values.name): values, "norm_scale": ("depth", paths.scales.numpy())}
            coords = {"part": list(map(str, paths.heads)), "depth": range(len(paths.scales))}
            used = {
                "position": paths.position,
                "through": " ".join(map(str, paths.through)) or None,
            }
            return make_result(name, variables, coords, settings=settings | used)

        return analyse

    return lift(model, prepare)


@analysis()
def qk_table(
    model: Source,
    data: Data | None = None,
    *,
    offsets: int | Sequence[int] = 1,
    n_sequences: Sequences = 32,
    seed: Seed = 0,
    heads: str | Sequence[str] | None = None,
    vocabulary: Sequence[int] | None = None,
    through: str | Sequence[str] | None = None,
    back: NonNegative = 1,
    mlps: bool = True,
    position: NonNegative | None = None,
) -> xr.Dataset:
    """Each head's attention score, before the softmax, of a query token on a key token.

    In layer 0 it is the model's own score, with the norm, the biases and the positions. In a later
    layer it is the score once the earlier MLPs have run, with the earlier heads at their means over
    `data`. `through` lets an earlier head pass a token on (K-composition). Through its previous-token
    head, an induction head's scores have a diagonal.

    Args:
        model: a transformer without edits or hooks, or a `Series` or a `Sweep` of them.
        data: prompts, on which only scales and means are measured: a task to sample, a `Batch`,
            tokens or text. By default a series' own task.
        offsets: how many positions the key stands before the query. One, or a list.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sample of a task.
        heads: the heads, such as "1.0 1.2" or "1.*". By default all, or all after `through`.
        vocabulary: the ids of the tokens to tabulate. By default all.
        through: an earlier head, or several, such as "0.1". The key and the value then hold what
            those heads write when they attend wholly to a token, in place of a token's embedding.
        back: how many positions before the key that token stands: 1 for a previous-token head. It
            matters only with learned positions.
        mlps: run the earlier MLPs, through which a trained head often reads. They aren't linear, so
            the other earlier heads write their means over `data`, and each norm has its own scale.
            With `through`, a position holds both its own token and the one passed on. A query is
            then averaged over the latter, and a key or a value over the former, all equally likely.
            If false, a head reads only the embedding or what `through` writes, and each norm's
            scale is fixed at its median over `data`.
        position: that of the query. By default the last of the longest prompt.

    Returns:
        `score[part, offset, query, key]`, where `part` names the head. A constant added to all of a
        query's scores changes no attention. `norm_scale[depth]` is the median scale of the norm
        before each attention layer, and last of the final norm.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4)
        >>> table = ml.qk_table(model, task, through="0.0")["score"].sel(part="1.0", offset=1)
        >>> table.argmax("key").values.tolist()
        [0, 1, 2, 3]
    """
    distances = _distinct("offsets", offsets)

    def table(paths: _Paths) -> xr.DataArray:
        cfg, places = paths.cfg, [paths.position - offset for offset in distances]
        if cfg.attention_dir == "causal" and min(distances) < 0:
            raise MixlensError("a causal model sees no key after its query: use offsets from 0 up")
        paths.measure(len(places) * len(paths.tokens), places)
        scores = []
        for head in paths.heads:
            queries = paths.read(head, "Q", paths.position, "query")
            keys = torch.stack([paths.read(head, "K", place, "key") for place in places])
            scores.append(queries @ paths.scoring[head.layer] @ keys.mT)
        coords = {"offset": distances, "query": paths.tokens, "key": paths.tokens}
        return xr.DataArray(torch.stack(scores).numpy(), coords, ["part", *coords], "score")

    paths_in = partial(
        _Paths,
        heads=heads,
        vocabulary=vocabulary,
        through=through,
        back=back,
        mlps=mlps,
        position=position,
    )
    return _tabulated("qk_table", model, data, paths_in, table, n_sequences, seed)


@analysis()
def ov_table(
    model: Source,
    data: Data | None = None,
    *,
    outputs: Sequence[int] | None = None,
    n_sequences: Sequences = 32,
    seed: Seed = 0,
    heads: str | Sequence[str] | None = None,
    vocabulary: Sequence[int] | None = None,
    through: str | Sequence[str] | None = None,
    back: NonNegative = 1,
    mlps: bool = True,
    position: NonNegative | None = None,
) -> xr.Dataset:
    """The logits that each head adds directly when it attends wholly to one token.

    The value is computed as the key of `qk_table` is, and `through` gives V-composition. What later
    parts make of the head's output is left out. The final norm's scale is fixed at its median over
    `data`. A head that copies has its highest logits on the diagonal.

    Args:
        model: a transformer without edits or hooks, or a `Series` or a `Sweep` of them.
        data: prompts, on which only scales and means are measured: a task to sample, a `Batch`,
            tokens or text. By default a series' own task.
        outputs: the ids of the tokens whose logits are tabulated. By default those of `vocabulary`
            if input and output tokens are the same, and else all that the task scores.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sample of a task.
        heads: the heads, such as "1.0 1.2" or "1.*". By default all, or all after `through`.
        vocabulary: the ids of the tokens to tabulate. By default all.
        through: earlier heads, such as "0.1", whose output the value holds, as in `qk_table`.
        back: how many positions before the attended one the token that they pass on stands.
        mlps: run the earlier MLPs, with the other earlier heads at their means, as in `qk_table`.
        position: that of the attended token. By default the last of the longest prompt.

    Returns:
        `logit[part, token, output]`, where `part` names the head, less the mean over all scored
        tokens. `norm_scale[depth]` is as in `qk_table`.

    Example:
        >>> task = ml.MarkovMixture(n_states=4)
        >>> ml.ov_table(ml.build_model(task), task, heads="0.*")["logit"].shape
        (4, 4, 4)
    """

    def table(paths: _Paths) -> xr.DataArray:
        size, (norm, W_U, _) = paths.cfg.d_vocab_out, paths.unembedding
        scored = _tokens("the task", paths.batch.scored_tokens, size)
        same = vocabulary is not None and size == paths.cfg.d_vocab
        default = paths.tokens if same else scored
        shown = default if outputs is None else _tokens("outputs", outputs, size)
        paths.measure(len(shown), [paths.position])
        centred = _exact(W_U[:, shown]) - _exact(W_U[:, scored].float().mean(dim=1, keepdim=True))
        unembedding = folded(norm, centred)[0] / paths.scales[-1]
        values = {head: paths.read(head, "V", paths.position, "key") for head in paths.heads}
        logits = [paths.written(head, own) @ unembedding for head, own in values.items()]
        coords = {"token": paths.tokens, "output": shown}
        return xr.DataArray(torch.stack(logits).numpy(), coords, ["part", *coords], "logit")

    paths_in = partial(
        _Paths,
        heads=heads,
        vocabulary=vocabulary,
        through=through,
        back=back,
        mlps=mlps,
        position=position,
    )
    return _tabulated("ov_table", model, data, paths_in, table, n_sequences, seed)
