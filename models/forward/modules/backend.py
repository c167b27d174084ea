"""A module's own forward pass, with edits made by hooks and with shortcuts that were verified."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mixlens.errors import MixlensError, first_line
from mixlens.models.forward.backend import (
    Backend,
    Edits,
    HeadInputs,
    PartKey,
    Site,
    Trace,
    Unembedding,
)
from mixlens.models.forward.modules import hooks, linear, weights
from mixlens.models.forward.modules.hooks import Attentions, Change, state_of
from mixlens.models.forward.modules.inputs import INPUTS, Inputs
from mixlens.models.forward.modules.probing import Setup, close, logits_of, require_positions
from mixlens.models.forward.modules.wrapping import layout_of, unwrapped
from mixlens.models.precision import dtype_of

_ORDER = ("resid_pre", "pattern", "z", "attn_out", "resid_mid", "post", "mlp_out", "resid_post")
_AFTER_HEADS = _ORDER[2:]
_AFTER_MLP_INPUT = {"mlp_in", "post", "mlp_out", "resid_post"}
_LATE = 4
"""Shortcuts are checked on this many last positions."""


class Shortcuts(NamedTuple):
    """What a pass leaves out.

    Attributes:
        gelu: GPT-2's activation as eight operations, in favour of torch's one.
        logits: those at positions that aren't selected.
        last_mlp: the last MLP at those positions.
        last_heads: the last output projection at those positions.
        below: this many layers, whose output is in the trace, or else their heads' and MLPs'.
        attention: that of the next layer, whose `z` is in the trace.
    """

    gelu: bool = False
    logits: bool = False
    last_mlp: bool = False
    last_heads: bool = False
    below: int = 0
    attention: bool = False


_FROM_MOST_TO_NONE = (
    Shortcuts(gelu=True, logits=True, last_mlp=True, last_heads=True),
    Shortcuts(gelu=True, logits=True, last_mlp=True),
    Shortcuts(logits=True),
    Shortcuts(),
)


class Verified(NamedTuple):
    """The most shortcuts that an intact pass can take, and what it gave on the trial's prompts."""

    shortcuts: Shortcuts
    tokens: Tensor
    logits: Tensor
    trace: Trace


class Pass(NamedTuple):
    """A pass that is about to run: its hooks are removed when `stack` closes."""

    stack: ExitStack
    rows: int
    length: int
    attentions: Attentions | None


class ModuleBackend(Backend):
    """A model with hooks of the user's always runs whole, from end to end."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.module, self.layout = model, unwrapped(model), layout_of(model)
        self.cfg, self.unmodified = self.layout.shape, not hooks.has_hooks(self.module)
        self.submodule, self.extrapolates = self.module.get_submodule, self.layout.extrapolates
        self._setup = Setup(self.module)
        modules = self._setup.modules
        self._multi_head = [each for each in modules if isinstance(each, nn.MultiheadAttention)]
        self._gelus = [each for each in modules if type(each).__name__ == "NewGELUActivation"]
        self._inputs = Inputs(self.module, self.layout)
        self._projections: dict[int, tuple[Any, Tensor, Tensor]] = {}
        self._unembedding: Unembedding | None = None

    def __call__(
        self,
        tokens: Tensor,
        select: Tensor | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Tensor:
        edits = edits or {}
        for site in edits:
            self.require(site)
        if select is None:
            select = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        try:
            shortcuts = self._shortcuts(select, edits, trace or {})
            if trace is not None and not edits and self.unmodified:
                edits = self._recorders(trace)
            return self._run(tokens, select, edits, trace or {}, shortcuts)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError, AssertionError, ValueError) as error:
            if not self.unmodified:
                raise
            real = tokens.is_floating_point()
            given = "inputs" if real else f"tokens from {int(tokens.min())} to {int(tokens.max())}"
            raise MixlensError(
                f"the model failed on {given} of shape {list(tokens.shape)} ({first_line(error)}): "
                "check that it takes prompts of this kind and length"
            ) from error

    def _run(
        self, tokens: Tensor, select: Tensor, edits: Edits, trace: Trace, shortcuts: Shortcuts
    ) -> Tensor:
        made = Counter[Site]()

        def counted(site: Site, activation: Tensor) -> Tensor:
            made[site] += 1
            # Copies, since the model may go on to change either tensor in place.
            return edits[site](activation.clone()).to(activation.dtype).clone()

        with self._setup.running() as stack:
            if torch.is_grad_enabled():
                hooks.with_frozen_weights(stack, self._setup.modules)
            attentions = None
            if self._multi_head or any(site.kind == "pattern" for site in edits):
                attentions = stack.enter_context(Attentions(self._multi_head, *select.shape))
            this = Pass(stack, len(select), select.shape[1], attentions)
            for site in sorted(
                edits, key=lambda s: _ORDER.index(s.kind) if s.kind in _ORDER else 1
            ):
                self.attach(this, site, partial(counted, site))
            self._skip(stack, select, trace, shortcuts)
            logits = logits_of(self.module, tokens, self.layout.options)
        for site in edits:
            if made[site] != 1:
                raise MixlensError(
                    f"on prompts of {select.shape[1]} tokens the model computes {site.words} "
                    f"{made[site]} times, where once is needed: turn off any chunking in its config"
                )
        if shortcuts.logits:
            return logits.reshape(int(select.sum()), self.cfg.d_vocab_out)
        return require_positions(logits, tokens)[select.to(logits.device)]

    def lacks(self, site: Site) -> str | None:
        layer, cfg = self.layout.layers[site.layer], self.cfg
        if site.kind in INPUTS:
            return self._inputs.lacks(site)
        if site.kind in ("pattern", "z", "attn_out") and layer.heads is None:
            return "that layer has no attention"
        if site.kind in ("post", "mlp_out") and layer.mlp_out is None:
            return cfg.no_mlps or "that layer has no MLP"
        match site.kind:
            case "resid_pre" | "resid_post" if self.layout.no_stream:
                return self.layout.no_stream
            case "resid_mid" if cfg.parallel_attn_mlp:
                return "this model's MLPs run beside attention"
            case "resid_mid" if cfg.not_additive:
                return str(cfg.not_additive)
            case "resid_mid" if not layer.attn_out:
                return "it has no attention"
            case "attn_out" if not layer.attn_out:
                return "no module of this model returns just that"
            case "post" if not layer.neurons:
                return "this MLP doesn't end in one linear layer"
            case "pattern" if not layer.patterns:
                return "this model's attention isn't one plain softmax that torch computes"
        return None

    def attach(self, this: Pass, site: Site, edit: Change) -> None:
        """Add the hooks that make one edit."""
        layer, stack, width = self.layout.layers[site.layer], this.stack, self.width(site)

        inputs = {"resid_pre": layer.block, "z": layer.heads, "post": layer.neurons}
        outputs = {"attn_out": layer.attn_out, "mlp_out": layer.mlp_out, "resid_post": layer.block}
        name = (inputs | outputs).get(site.kind, layer.attn_out)

        def by_position(x: Tensor) -> Tensor:
            if name in self.layout.sequence_first:
                batch_first = x.reshape(this.length, this.rows, *width).transpose(0, 1)
                return edit(batch_first).transpose(0, 1).reshape(x.shape)
            return edit(x.reshape(this.rows, this.length, *width)).reshape(x.shape)

        if site.kind in inputs:
            hooks.on_input(stack, self.submodule(str(inputs[site.kind])), by_position)
        elif site.kind == "mlp_out" and layer.mlp_beside:
            other: list[Tensor] = []
            for change in (hooks.keeping(other), torch.zeros_like):
                hooks.on_output(stack, self.submodule(layer.mlp_beside), change)
            for change in (lambda x: x + other[0].reshape(x.shape), by_position):
                hooks.on_output(stack, self.submodule(str(layer.mlp_out)), change)
        elif site.kind in outputs:
            hooks.on_output(stack, self.submodule(str(outputs[site.kind])), by_position)
        elif site.kind in INPUTS:
            self._inputs.attach(stack, (this.rows, this.length), site, edit)
        elif site.kind == "pattern":

            def of_keys(weights: Tensor) -> Tensor:
                keys, sink = weights.tensor_split([this.length], dim=-1)
                return torch.cat([edit(keys), sink], dim=-1)

            attention = self.submodule(str(layer.attention))
            switch = partial(setattr, this.attentions, "edit")
            stack.enter_context(attention.register_forward_pre_hook(lambda *_: switch(of_keys)))
            stack.enter_context(attention.register_forward_hook(lambda *_: switch(None)))
        else:  # no module sees the stream between attention and the MLP, so attention's output moves
            before: list[Tensor] = []

            def moved(output: Tensor) -> Tensor:
                stream = before[0].reshape(output.shape) + output
                return output + (by_position(stream) - stream)

            hooks.on_input(stack, self.submodule(str(layer.block)), hooks.keeping(before))
            hooks.on_output(stack, self.submodule(str(layer.attn_out)), moved)

    def width(self, site: Site) -> tuple[int, ...]:
        layer = self.layout.layers[site.layer]
        own = {"z": (layer.n_heads, layer.d_head), "post": (layer.d_mlp or 0,)}
        return own.get(site.kind, (self.cfg.d_model,))

    def _recorders(self, trace: Trace) -> Edits:
        def record(site: Site, activation: Tensor) -> Tensor:
            trace[site] = activation
            return activation

        layers = range(self.cfg.n_layers)
        sites = {Site("z", layer) for layer in layers if self.layout.layers[layer].heads}
        sites |= {site for layer in layers for site in self._to_start_at(layer)}
        return {site: partial(record, site) for site in sites}

    def _to_start_at(self, layer: int) -> list[Site]:
        """What a trace must hold. Without a stream between blocks, that is all earlier outputs."""
        if not self.layout.no_stream:
            return [Site("resid_pre", layer)]
        earlier = (Site(kind, index) for index in range(layer) for kind in ("z", "mlp_out"))
        return [site for site in earlier if not self.lacks(site)]

    def _skip(self, stack: ExitStack, select: Tensor, trace: Trace, shortcuts: Shortcuts) -> None:
        layers = self.layout.layers

        def selected(x: Tensor) -> Tensor:
            return x.reshape(*select.shape, -1)[select.to(x.device)][None]

        def spread(x: Tensor) -> Tensor:
            # NaN shows if the other positions are read after all, but would spoil gradients.
            unread = 0 if torch.is_grad_enabled() else torch.nan
            whole = x.new_full((*select.shape, x.shape[-1]), unread)
            return whole.index_put((select.to(x.device),), x.reshape(-1, x.shape[-1]))

        for module in self._gelus if shortcuts.gelu else ():
            hooks.set_for_now(stack, vars(module), "forward", partial(F.gelu, approximate="tanh"))
        for site in self._to_start_at(shortcuts.below) if shortcuts.below else ():
            self._from_trace(stack, site, trace[site])
        if shortcuts.attention:
            self._from_trace(stack, Site("z", shortcuts.below), trace[Site("z", shortcuts.below)])
        last = layers[-1]
        for name, taken in ((last.heads, shortcuts.last_heads), (last.mlp, shortcuts.last_mlp)):
            if taken and name:
                hooks.on_input(stack, self.submodule(name), selected)
                hooks.on_output(stack, self.submodule(name), spread)
        if shortcuts.logits:
            hooks.on_input(stack, self.submodule(str(self.layout.unembed)), selected)

    def _from_trace(self, stack: ExitStack, site: Site, values: Tensor) -> None:
        """The modules that compute this activation don't run."""
        layers = self.layout.layers
        own = layers[site.layer]

        def skip(name: str | None, output: Callable[[], Tensor]) -> None:
            hooks.skip(stack, self.submodule(str(name)), self.layout.returns[str(name)], output)

        if site.kind == "z":
            skip(own.attention, partial(self.submodule(str(own.heads)), values.flatten(2)))
            return
        names = [own.mlp_out] if site.kind == "mlp_out" else [x.block for x in layers[: site.layer]]
        values = values.transpose(0, 1) if names[0] in self.layout.sequence_first else values
        output = values.clone(memory_format=torch.contiguous_format)
        for name in names:
            skip(name, lambda: output)

    def _shortcuts(self, select: Tensor, edits: Edits, trace: Trace) -> Shortcuts:
        """The most that this pass can leave out."""
        if not self.unmodified:
            return Shortcuts()
        taken = self._intact.shortcuts
        in_last = {site.kind for site in edits if site.layer == self.cfg.n_layers - 1}
        if select.all():
            taken = Shortcuts(taken.gelu)
        elif in_last & _AFTER_MLP_INPUT:
            taken = Shortcuts(taken.gelu, taken.logits)
        elif in_last & {"attn_out", "resid_mid"}:
            taken = taken._replace(last_heads=False)
        first = min((site.layer for site in edits), default=0)
        if not edits or not all(site in trace for site in self._to_start_at(first)):
            return taken
        layer, times = self.layout.layers[first], self.layout.times
        mlp_first = layer.heads and layer.mlp_out and times[layer.mlp_out] < times[layer.heads]
        after_heads = ("z", "attn_out") if mlp_first else _AFTER_HEADS
        own = (site.kind in after_heads for site in edits if site.layer == first)
        known = all(own) and Site("z", first) in trace and layer.attention
        for attention in (True, False):
            saves_work = known if attention else first > 0
            if saves_work and self._resumes(first, attention):
                return taken._replace(below=first, attention=attention)
        return taken

    def _verified(self, key: Hashable, check: Callable[[], bool]) -> bool:
        if key not in self.layout.verified:
            self.layout.verified[key] = False
            with suppress(Exception), torch.no_grad():  # the model's own code may raise anything
                self.layout.verified[key] = check()
        return bool(self.layout.verified[key])

    @property
    def _intact(self) -> Verified:
        if Verified not in self.layout.verified:
            self.layout.verified[Verified] = self._most_shortcuts()
        return self.layout.verified[Verified]  # type: ignore[no-any-return]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _most_shortcuts(self) -> Verified:
        # The prompts get an order of their own, so that no other trial repeats their activations.
        tokens, whole = (x.roll(1, dims=0) for x in (self.layout.tokens, self.layout.logits))
        select = _late(tokens, tokens.shape[1])
        expected = whole[select.to(whole.device)]
        for shortcuts in _FROM_MOST_TO_NONE:
            with suppress(Exception):  # the model's own code may raise anything
                recorders = self._recorders(trace := Trace())
                logits = self._run(tokens, select, recorders, {}, shortcuts)
                if close(logits, expected, self.cfg.dtype):
                    return Verified(shortcuts, tokens, logits, trace)
        return Verified(Shortcuts(), tokens, expected, {})

    def _resumes(self, layer: int, attention: bool) -> bool:
        """Whether a pass that starts from the trace at this layer gives the intact pass's logits.

        The skipped layers last ran on the user's prompts, so it shows if they leave anything behind.
        """
        shortcuts, tokens, expected, trace = self._intact
        shortcuts = shortcuts._replace(below=layer, attention=attention)

        def check() -> bool:
            logits = self._run(tokens, _late(tokens, tokens.shape[1]), {}, trace, shortcuts)
            # The remaining layers repeat the same arithmetic, so half precision excuses nothing.
            return close(logits, expected, torch.float32)

        return self._verified((layer, attention), check)

    def may_cut(self, prompt: Tensor, lengths: Tensor) -> bool:
        """Tried on the shortest, a middling and the longest cut, as positions may depend on length."""
        causal = (
            self.cfg.attention_dir == "causal" and self.unmodified and not self.layout.by_length
        )
        cuts = sorted({length for length in lengths.tolist() if 0 < length < len(prompt)})
        if not causal or not cuts:
            return False
        tokens, ends = (
            prompt[None].to(self.device),
            sorted({cuts[0], cuts[len(cuts) // 2], cuts[-1]}),
        )

        def check() -> bool:
            select = torch.stack([_late(tokens, end) for end in ends]).any(dim=0)
            whole, places = self(tokens, select), select[0].nonzero()[:, 0]
            for end in ends:
                expected = whole[(places < end).to(whole.device)]
                if not close(self(tokens[:, :end], select[:, :end]), expected, torch.float32):
                    return False
            return True

        return self._verified((len(prompt), *ends), check)

    def floats_per_token(self, length: int, *, edited: bool) -> int:
        cfg = self.cfg
        floats = 3 * (cfg.d_mlp or 4 * cfg.d_model) + (8 + 4 * cfg.n_layers) * cfg.d_model
        logits = 0 if self.unmodified and self._intact.shortcuts.logits else 2 * cfg.d_vocab_out
        return int(floats + logits + cfg.n_heads * (4 + 2 * cfg.n_layers) * length)

    def _projection(self, layer: int) -> tuple[Tensor, Tensor]:
        """A predictor with edits keeps its back end, and its model may be trained meanwhile."""
        self.require(Site("z", layer))
        own = self.layout.layers[layer]
        state = state_of(module := self.submodule(str(own.heads)))
        if layer not in self._projections or self._projections[layer][0] != state:
            weight, bias = linear.affine(module, own.n_heads * own.d_head, dtype_of(self.module))
            self._projections[layer] = state, weight.unflatten(0, (own.n_heads, -1)), bias
        return self._projections[layer][1:]

    def W_O(self, layer: int) -> Tensor:
        return self._projection(layer)[0]

    def b_O(self, layer: int) -> Tensor:
        return self._projection(layer)[1]

    def unembedding(self) -> Unembedding:
        self._unembedding = self._unembedding or linear.unembedding(self.module, self.layout)
        return self._unembedding

    def W_pos(self, place: int) -> Tensor:
        return weights.position(self.module, self.layout, place)

    def head_inputs(self, layer: int) -> HeadInputs:
        return weights.head_inputs(self.module, self.layout, self._inputs, layer)

    def score_matrices(self, layer: int, query: int, keys: Sequence[int]) -> Tensor:
        self.require(Site("pattern", layer))
        offsets = [query - key for key in keys]
        return weights.score_matrices(self.module, self.layout, self._inputs, layer, offsets)

    def parameters(self) -> dict[str, Tensor]:
        return weights.parameters(self.module)

    def weights_of(self, parts: Collection[PartKey]) -> dict[str, Any]:
        return weights.weights_of(self.module, self.layout, self._inputs, parts)

    def with_parameters(self, changed: Mapping[str, Tensor]) -> nn.Module:
        return weights.with_parameters(self.model, changed)


def _late(tokens: Tensor, end: int) -> Tensor:
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return ((end - _LATE <= places) & (places < end)).expand(len(tokens), -1)
