"""All that trial passes show about a module: its layers, and how they read and write."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mixlens.errors import MixlensError
from mixlens.models.forward.backend import UNLIMITED, Shape
from mixlens.models.forward.modules import hooks
from mixlens.models.forward.modules.layers import Layer, Names, Survey
from mixlens.models.forward.modules.probing import (
    Call,
    Probe,
    close,
    has_matrix,
    probe_for,
    upstream,
)
from mixlens.models.precision import dtype_of


@dataclass(frozen=True)
class Readers:
    """The names of those modules, as far as they were found. `inputs.py` checks them before use.

    Attributes:
        projections: the linear layers that make queries, keys and values, with their widths.
        norm: what turns the stream into their input; None if they take the stream itself.
        n_key_value_heads: as many as the projections have room for.
        mlp: the module whose input only the MLP reads: its own norm, or else the MLP itself.
        shared_norm: whether that input is the output of `norm`.
    """

    projections: tuple[tuple[str, int], ...] = ()
    norm: str | None = None
    n_key_value_heads: int = 0
    mlp: str | None = None
    shared_norm: bool = False


def readers_of(seen: Survey, layer: Layer, *, parallel: bool) -> Readers:
    """By which modules took which values in the recorded pass."""
    if layer.block is None or layer.heads is None:
        return Readers()
    probe, block, heads = seen.probe, seen.call(layer.block), seen.call(layer.heads)

    def same(a: Tensor | None, b: Tensor | None) -> bool:
        a, b = probe.by_position(a), probe.by_position(b)
        return a is not None and b is not None and close(a, b, dtype_of(probe.model))

    calls = [c for c in seen.recording.calls if block.holds(c) and not c.holds(heads)]
    calls = [c for c in calls if len(seen.recording.of(c.name)) == 1 and c.output is not None]
    mlp = None if layer.mlp is None else seen.call(layer.mlp)
    before = [c for c in calls if c.end < heads.start and not (mlp and mlp.holds(c))]
    matrices = _outermost(c for c in before if has_matrix(c.module))
    if not matrices:
        return Readers()
    normed = matrices[0].given
    norm = next((c for c in before if same(c.given, block.given) and same(c.output, normed)), None)
    if norm is None and not same(normed, block.given):
        return Readers()
    projections = [c for c in matrices if same(c.given, normed)]
    widths = [c.output.numel() // probe.tokens.shape[:2].numel() for c in projections]  # type: ignore[union-attr]
    n_shared, rest = divmod(sum(widths) - layer.n_heads * layer.d_head, 2 * layer.d_head)
    if rest or n_shared < 1 or layer.n_heads % n_shared or any(w % layer.d_head for w in widths):
        return Readers()

    stream, later = probe.by_position(block.given), [c for c in calls if c.start > heads.end]
    if parallel:
        taken = [*projections, *filter(None, [norm])]
        later = [c for c in calls if not any(own.holds(c) or c.holds(own) for own in taken)]
    elif heads.output is not None and heads.output.numel() == stream.numel():  # type: ignore[union-attr]
        stream = stream + probe.by_position(heads.output)  # type: ignore[operator]
    entry = next((c for c in later if same(c.given, stream)), None)
    shared = entry is None and mlp is not None and parallel and same(mlp.given, normed)
    return Readers(
        tuple(zip((c.name for c in projections), widths, strict=True)),
        None if norm is None else norm.name,
        n_shared,
        layer.mlp if shared else None if entry is None else entry.name,
        shared,
    )


def _outermost(calls: Iterable[Call]) -> list[Call]:
    """A linear layer with adapters calls several others."""
    kept: list[Call] = []
    for call in calls:
        if not kept or not kept[-1].holds(call):
            kept.append(call)
    return kept


_NO_MLP_FOUND = "none was found by trial: name them with mixlens.wrap(model, mlps=)"


@dataclass(frozen=True, eq=False)
class Naming:
    """The arguments of `wrap` that say how a module is built. None is to be found by trial."""

    heads: Names | None = None
    n_heads: int | None = None
    mlps: Names | None = None
    n_ctx: int | None = None
    example: Tensor | None = None


@dataclass(frozen=True)
class Layout:
    """It holds names and no modules, so that keeping it keeps no model alive.

    Attributes:
        tokens, options: the trial's prompts, and the keywords with which the model is called.
        logits: the model's, on those prompts.
        no_stream: why the blocks' inputs aren't the residual stream, if they aren't.
        embedding: the table of tokens.
        unembed, final_norm: the modules that turn the stream into logits.
        returns: the length of the tuple that a module returns; 0 for a tensor.
        times: when each module's last call started and ended, in the order of events.
        by_length: whether positions are encoded differently in longer prompts.
        extrapolates: whether `shape.n_ctx` is only what the config of a rotary model declares.
        sequence_first: the modules of the layers that work on `[pos, batch, width]`.
        verified: whether each shortcut that was tried gave the whole pass's logits, and what the
            trials of `Inputs` showed.
    """

    layers: tuple[Layer, ...]
    readers: tuple[Readers, ...]
    shape: Shape
    tokens: Tensor
    options: dict[str, Any]
    logits: Tensor
    no_stream: str
    embedding: str | None
    unembed: str | None
    final_norm: str | None
    returns: dict[str, int]
    times: dict[str, tuple[int, int]]
    by_length: bool
    extrapolates: bool
    sequence_first: frozenset[str]
    verified: dict[Any, Any] = field(default_factory=dict)


def text_config(model: nn.Module) -> Any:
    """The config of a Hugging Face model's language model; None for other modules."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


@torch.inference_mode(False)
def survey(model: nn.Module, naming: Naming) -> Layout:
    config = text_config(model)
    n_ctx = naming.n_ctx or _declared_context(model, config)
    with ExitStack() as stack:
        if getattr(config, "_attn_implementation", None) not in (None, "eager", "sdpa"):
            # Other kernels hide their softmax, so the trial runs without them.
            hooks.with_eager_attention(stack, config)
            layout = _layout(model, naming, n_ctx, config)
            return replace(layout, layers=tuple(replace(x, patterns=False) for x in layout.layers))
        return _layout(model, naming, n_ctx, config)


def _layout(model: nn.Module, naming: Naming, n_ctx: int, config: Any) -> Layout:
    probe, logits = probe_for(model, naming.example, n_ctx)
    probe, changed = _with_one_token_changed(probe, logits, cached=config is not None)
    seen = Survey(probe, logits)
    causal = _is_causal(seen, changed)
    layers = seen.layers(naming.heads, naming.n_heads, naming.mlps)
    no_stream, calls = _no_stream(seen, layers), seen.recording.calls
    attending = next(layer for layer in layers if layer.heads)
    d_mlps = {layer.d_mlp for layer in layers if layer.mlp_out}
    written: Any = seen.call(str(attending.heads)).output
    stream: Any = written if no_stream else seen.call(str(attending.block)).given
    embedding, positions = _tables(seen)
    n_heads, shared = max(x.n_heads for x in layers), getattr(config, "num_key_value_heads", None)
    parallel = not no_stream and any(_is_parallel(seen, layer) for layer in layers)
    not_additive = no_stream or _not_additive(seen, layers)
    readers = [Readers() if no_stream else readers_of(seen, x, parallel=parallel) for x in layers]
    shared = max(each.n_key_value_heads for each in readers) or shared
    unseen = bool(not_additive) and not any(layer.mlp_out for layer in layers)
    shape = Shape(
        n_layers=len(layers),
        n_heads=n_heads,
        d_head=max(layer.d_head for layer in layers),
        d_model=stream.shape[-1],
        d_mlp=d_mlps.pop() if len(d_mlps) == 1 else None,
        d_vocab=None if embedding is None else vars(embedding.module)["num_embeddings"],
        d_vocab_out=logits.shape[-1],
        n_ctx=min(n_ctx, positions),
        attention_dir="causal" if causal else "bidirectional",
        dtype=dtype_of(model),
        parallel_attn_mlp=parallel,
        n_key_value_heads=shared if isinstance(shared, int) and shared < n_heads else None,
        heads_by_layer=tuple(layer.n_heads for layer in layers),
        mlp_by_layer=tuple(layer.mlp_out is not None for layer in layers),
        no_mlps=seen.no_mlps or (_NO_MLP_FOUND if unseen else ""),
        not_additive=not_additive,
    )
    last = seen.call(str(layers[-1].block or attending.heads)).end
    after = [c for c in calls if c.start > last and len(seen.recording.of(c.name)) == 1]
    after = [c for c in after if c.output is not None and probe.by_position(c.given) is not None]
    unembed = next((c.name for c in after if has_matrix(c.module)), None)
    norm = next((c.name for c in after if "norm" in type(c.module).__name__.lower()), None)
    return Layout(
        layers=tuple(layers),
        readers=tuple(readers),
        shape=shape,
        tokens=probe.tokens,
        options=dict(probe.options),
        logits=logits,
        no_stream=no_stream,
        embedding=None if embedding is None else embedding.name,
        unembed=unembed,
        final_norm=norm,
        returns={call.name: call.length for call in calls},
        times={call.name: (call.start, call.end) for call in calls},
        by_length=any(kind in str(_rope_types(model)) for kind in ("dynamic", "longrope")),
        extrapolates=bool(_rope_types(model)) and not naming.n_ctx and positions == UNLIMITED,
        sequence_first=_sequence_first(seen, layers),
    )


def _sequence_first(seen: Survey, layers: list[Layer]) -> frozenset[str]:
    """A module that takes the two axes as one has them in the order of the module around it."""
    names = set()
    for x in layers:
        for name in filter(None, (x.block, x.heads, x.attn_out, x.mlp_out, x.neurons)):
            around = [call for call in seen.recording.calls if call.holds(seen.call(name))]
            shown = [values for call in around for values in (call.given, call.output)]
            apart = [v for v in shown if seen.probe.by_position(v) is not None and v.ndim > 2]  # type: ignore[union-attr]
            if apart and seen.probe.is_sequence_first(apart[-1]):
                names.add(name)
    return frozenset(names)


def _rope_types(model: nn.Module) -> list[Any]:
    return [vars(module)["rope_type"] for module in model.modules() if "rope_type" in vars(module)]


def _declared_context(model: nn.Module, config: Any) -> int:
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    sizes = (getattr(config, name, None) for name in names)
    declared = next((size for size in sizes if isinstance(size, int) and size > 0), UNLIMITED)
    # Scaled rotary positions are made to go beyond the length that the config gives.
    scaled = any(kind in str(_rope_types(model)) for kind in ("dynamic", "linear", "yarn"))
    return UNLIMITED if scaled else declared


def _tables(seen: Survey) -> tuple[Call | None, int]:
    """The embedding that looks up the tokens, and the rows of the one for the positions."""
    tokens, embedding, n_ctx = seen.probe.tokens, None, UNLIMITED
    for call in seen.recording.calls:
        if isinstance(call.module, nn.Embedding) and call.given is not None:
            given, size = call.given.to(tokens.device), call.module.num_embeddings
            places = torch.arange(tokens.shape[1], device=tokens.device)
            if given.shape == tokens.shape and torch.equal(given, tokens):
                embedding = embedding or call
            elif given.shape[-1:] == places.shape and bool((given == places).all()):
                n_ctx = min(n_ctx, size)
    return embedding, n_ctx


def _with_one_token_changed(probe: Probe, logits: Tensor, *, cached: bool) -> tuple[Probe, Tensor]:
    """The logits when the first prompt ends otherwise, which no other prompt may notice.

    A `cached` model is first tried without its cache, which the probe that is returned then leaves
    out. Some families need it, to share keys between layers.
    """
    tokens, dtype = probe.tokens.clone(), dtype_of(probe.model)
    others = probe.tokens.flatten(0, 1)
    differing = (others != tokens[0, -1]).reshape(len(others), -1).any(dim=1)
    tokens[0, -1] = others[differing.int().argmax()]
    if cached:
        with suppress(Exception):  # the model's own code may raise anything
            uncached = replace(probe, options={"use_cache": False})
            if close((changed := uncached.logits(tokens))[1:], logits[1:], dtype):
                return uncached, changed
    if not close((changed := probe.logits(tokens))[1:], logits[1:], dtype):
        raise MixlensError(
            f"this {type(probe.model).__name__}'s output for one prompt changes with the others in "
            "the batch, or from call to call: it must take [batch, pos], and be deterministic in "
            "eval mode"
        )
    return probe, changed


def _is_causal(seen: Survey, changed: Tensor) -> bool:
    """No head looks ahead, and no position noticed that the first prompt's last token `changed`."""
    length, dtype = changed.shape[1], dtype_of(seen.probe.model)
    patterns = seen.recording.patterns.values()
    if any(p.shape[1] > 1 and p.shape[3] == length and p.triu(1).gt(0).any() for p in patterns):
        return False
    return length == 1 or close(changed[0, :-1], seen.logits[0, :-1], dtype)


def _no_stream(seen: Survey, layers: list[Layer]) -> str:
    if layers[0].block is None:
        return "this model's layers aren't modules of their own, which take and return that stream"
    blocks = [seen.call(str(layer.block)) for layer in layers]
    for block in blocks:
        given, output = block.given, block.output
        plain = given is not None and given.ndim == 3 and seen.probe.by_position(given) is not None
        if not plain or output is None or output.shape != given.shape:  # type: ignore[union-attr]
            return f"{block.name} doesn't take and return one stream [batch, pos, d_model]"
    for earlier, later in pairwise(blocks):
        output, given = (seen.probe.by_position(x) for x in (earlier.output, later.given))
        if not close(output, given, dtype_of(seen.probe.model)):  # type: ignore[arg-type]
            return f"the input of {later.name} isn't the output of {earlier.name}"
    return ""


def _is_parallel(seen: Survey, layer: Layer) -> bool:
    """Whether the MLP's input doesn't depend on its layer's heads."""
    if layer.heads is None or layer.mlp is None:
        return False
    inner = [
        c for c in seen.recording.calls if seen.call(layer.mlp).holds(c) and c.node_in is not None
    ]
    goal, start = seen.call(layer.heads).node_after, seen.call(str(layer.block)).node_in
    read = upstream((call.node_in for call in inner), lambda node: node is start)
    return bool(inner) and goal is not None and goal not in read


def _not_additive(seen: Survey, layers: list[Layer]) -> str:
    """Put in made-up outputs of projections and MLPs, and see whether each block just adds them."""
    probe, generator = seen.probe, torch.Generator().manual_seed(0)
    terms: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def made_up(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=generator, device="cpu").to(x.dtype).to(x.device)

    def prepare(stack: ExitStack) -> None:
        module = probe.model.get_submodule
        for layer, own in terms.items():
            hooks.on_input(stack, module(str(layer.block)), hooks.keeping(own))
            for name in filter(None, (layer.heads, layer.mlp_beside, layer.mlp_out)):
                hooks.on_output(stack, module(name), made_up)
                hooks.on_output(stack, module(name), hooks.keeping(own))
            hooks.on_output(stack, module(str(layer.block)), hooks.keeping(own))

    probe.logits(prepare=prepare)
    for layer, (*added, output) in terms.items():
        if layer.heads and not has_matrix(seen.call(layer.heads).module):
            return f"{layer.heads} isn't a linear layer"
        *added, output = (
            x.transpose(0, 1) if probe.is_sequence_first(x) else x for x in (*added, output)
        )
        alike = all(term.numel() == output.numel() for term in added)
        total = (
            torch.stack([term.reshape(output.shape) for term in added]).sum(0) if alike else None
        )
        if total is None or not close(total, output, dtype_of(probe.model)):
            return f"{layer.block} does more than add their outputs to it"
    return ""
