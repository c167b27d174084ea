"""A head's QK and OV circuits as tables over tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.linear_paths import folded, norm_scale, unedited
from mixlens.interp.analyses.loss import load_prompts
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs import parts
from mixlens.interp.inputs.batches import Data, whole_numbers
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.inputs.parts import Part
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.models.forward.backend import Site
from mixlens.models.precision import in_float32
from mixlens.signatures import NonNegative
from mixlens.tasks.task import Batch, Task, require_discrete, require_size

Role = Literal["query", "key", "alone"]
"""Which token indexes a stream: its own, the one passed on by `through`, or its own without those."""

MAX_ENTRIES = 2**24
# With these settings, scores or values are no longer linear in what a head reads.
_NONLINEAR = ("use_qk_norm", "clip_qkv", "use_logn_attn", "use_dynamic_ntk_rope", "load_in_4bit")
_CAPS = ("attn_scores_soft_cap", "output_logits_soft_cap")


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
        self.model = model = unedited(predictor, "QK and OV tables")
        self.batch, self.back, cfg = batch, back, model.cfg
        self.mlps = mlps and not cfg.attn_only
        unusual = [name for name in _NONLINEAR if getattr(cfg, name, None)]
        unusual += [name for name in _CAPS if getattr(cfg, name) > 0]
        if getattr(model.blocks[0].attn, "q_norm", None) is not None:
            unusual.append("q_norm")
        if cfg.positional_embedding_type not in ("standard", "rotary"):
            unusual.append(f"{cfg.positional_embedding_type} positions")
        if unusual:
            raise MixlensError(
                f"QK and OV tables don't support a model with {unusual[0]}: measure its heads on "
                "prompts with attention_maps and logit_attribution"
            )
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
        self.scales, self.means = torch.ones(0), dict[int, Tensor]()
        self._streams: dict[tuple[int, int, Role], Tensor] = {}

    def measure(self, entries: int, places: Sequence[int]) -> None:
        """Check a table's size and the positions of its keys, then measure scales and means."""
        model, cfg = self.model, self.model.cfg
        if (entries := entries * len(self.heads) * len(self.tokens)) > MAX_ENTRIES:
            raise MixlensError(
                f"the tables would have {entries:,} entries, past the limit of {MAX_ENTRIES:,}: "
                "choose some tokens with vocabulary, or fewer heads"
            )
        if self.mlps and self.through:
            require_size(
                "the MLPs on every pair in vocabulary", 8 * len(self.tokens) ** 2 * cfg.d_mlp
            )
            places = [*places, self.position]
        earlier = [place - self.back for place in places if self.through]
        for place in (self.position, *places, *earlier):
            if not 0 <= place < cfg.n_ctx:
                raise MixlensError(
                    f"this puts a token at position {place}, but the model has positions 0 to "
                    f"{cfg.n_ctx - 1}: change position, offsets or back"
                )
        norms = {Site("resid_pre", layer): block.ln1 for layer, block in enumerate(model.blocks)}
        norms[Site("resid_post", cfg.n_layers - 1)] = getattr(model, "ln_final", None)
        outputs = [Site("z", layer) for layer in range(cfg.n_layers) if self.mlps]
        scales, count = [], int(self.batch.mask.sum())
        for chunk, trace in Caller(model, hooked=True).activations(self.batch, [*norms, *outputs]):
            real = {site: values[chunk.mask].float() for site, values in trace.items()}
            scales.append(torch.cat([norm_scale(n, real[site]) for site, n in norms.items()], 1))
            for site in outputs:
                share = _exact(real[site].sum(dim=0)) / count
                self.means[site.layer] = self.means.get(site.layer, 0) + share
        # A median, since the first position often has a huge norm.
        self.scales = torch.cat(scales).median(dim=0).values.double().cpu()

    def stream(self, layer: int, place: int, role: Role) -> Float[Tensor, "token d_model"]:
        """The residual stream that a layer reads at a position, divided by its norm's scale."""
        if (layer, place, role) in self._streams:
            return self._streams[layer, place, role]
        model = self.model
        through = self.through if role == "key" or (role == "query" and self.mlps) else []
        # The axes are the token passed on, the position's own token, and d_model.
        stream = _exact(model.embed(torch.tensor([self.tokens], device=model.W_E.device)))
        if through and not self.mlps:
            stream = torch.zeros_like(stream[:, :1])
        if model.cfg.positional_embedding_type == "standard":
            stream = stream + _exact(model.W_pos[place])
        for index, block in enumerate(model.blocks[:layer]):
            before, stream = stream, stream + _exact(block.attn.b_O)
            for head in (Part(index, number) for number in range(model.cfg.n_heads)):
                if head in through:
                    stream = stream + self.output(head, place - self.back, "alone")[:, None]
                elif self.mlps:
                    stream = stream + self.means[index][head.head] @ _exact(
                        block.attn.W_O[head.head]
                    )
            if self.mlps:
                read = before if model.cfg.parallel_attn_mlp else stream
                stream = stream + _exact(block.mlp(block.ln2(read.to(block.attn.W_O))))
        fixed = layer > 0 and not self.mlps
        stream = stream / (
            self.scales[layer] if fixed else norm_scale(model.blocks[layer].ln1, stream)
        )
        self._streams[layer, place, role] = stream.mean(dim=1 if through and role == "key" else 0)
        return self._streams[layer, place, role]

    def read(
        self, head: Part, letter: str, place: int, role: Role
    ) -> Float[Tensor, "token d_head"]:
        """A head's query, key or value at a position, before any rotation."""
        block, stream = self.model.blocks[head.layer], self.stream(head.layer, place, role)
        own, own_bias = (_exact(getattr(block.attn, f"{x}_{letter}")[head.head]) for x in "Wb")
        weight, bias = folded(block.ln1, own)
        return stream @ weight + bias + own_bias

    def output(self, head: Part, place: int, role: Role) -> Float[Tensor, "token d_model"]:
        """What a head writes when it attends wholly to one position."""
        weight = _exact(self.model.blocks[head.layer].attn.W_O[head.head])
        return self.read(head, "V", place, role) @ weight

    def rotated(self, head: Part, vectors: Tensor, place: int) -> Float[Tensor, "token d_head"]:
        if self.model.cfg.positional_embedding_type != "rotary":
            return vectors
        attention = self.model.blocks[head.layer].attn
        # Not every device has double precision.
        return _exact(attention.apply_rotary(vectors.float()[:, None, None], place)[:, 0, 0])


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
            with in_float32(paths.model):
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
        model: a `HookedTransformer` without edits or hooks, or a `Series` or a `Sweep` of them.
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
        cfg, places = paths.model.cfg, [paths.position - offset for offset in distances]
        if cfg.attention_dir == "causal" and min(distances) < 0:
            raise MixlensError("a causal model sees no key after its query: use offsets from 0 up")
        paths.measure(len(places) * len(paths.tokens), places)
        scores = []
        for head in paths.heads:
            attention = paths.model.blocks[head.layer].attn
            if attention.attn_type == "local" and max(distances) >= cfg.window_size:
                raise MixlensError(f"head {head} sees offsets below {cfg.window_size}: use those")
            query = paths.read(head, "Q", paths.position, "query")
            query = paths.rotated(head, query, paths.position) / float(attention.attn_scale)
            keys = [paths.rotated(head, paths.read(head, "K", at, "key"), at) for at in places]
            scores.append(query @ torch.stack(keys).mT)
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
        model: a `HookedTransformer` without edits or hooks, or a `Series` or a `Sweep` of them.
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
        model, size = paths.model, paths.model.cfg.d_vocab_out
        scored = _tokens("the task", paths.batch.scored_tokens, size)
        same = vocabulary is not None and size == model.cfg.d_vocab
        default = paths.tokens if same else scored
        shown = default if outputs is None else _tokens("outputs", outputs, size)
        paths.measure(len(shown), [paths.position])
        centred = _exact(model.W_U[:, shown]) - _exact(model.W_U[:, scored].float().mean(1, True))
        unembedding = folded(getattr(model, "ln_final", None), centred)[0] / paths.scales[-1]
        logits = [paths.output(head, paths.position, "key") @ unembedding for head in paths.heads]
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
