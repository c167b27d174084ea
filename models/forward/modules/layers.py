"""Finding a module's blocks, heads and MLPs by what they do, or checking those that a user named."""

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mixlens.errors import MixlensError, brief, suggest
from mixlens.models.forward.modules import hooks
from mixlens.models.forward.modules.probing import Call, Probe, close, has_matrix, upstream
from mixlens.models.precision import dtype_of

Names = str | Sequence[str]
_NAME_THEM = "name its attention's output projections with mixlens.wrap(model, heads=, n_heads=)"


@dataclass(frozen=True)
class Layer:
    """The names of one layer's modules; None where it has no such module.

    Attributes:
        block: takes and returns the residual stream.
        heads: the output projection, whose input is `z`.
        attention: the innermost module that calls `heads`.
        patterns: whether one softmax in `attention` is the pattern of its heads.
        attn_out, mlp_out: return what is added to the stream, after any norm of their own.
        mlp: the outermost module that computes the MLP and nothing else.
        mlp_beside: runs before `mlp_out`, and the MLP's output is the sum of theirs.
        neurons: the MLP's last matrix, whose input has `d_mlp` neurons.
    """

    block: str | None = None
    heads: str | None = None
    n_heads: int = 0
    d_head: int = 0
    attention: str | None = None
    patterns: bool = False
    attn_out: str | None = None
    mlp: str | None = None
    mlp_out: str | None = None
    mlp_beside: str | None = None
    neurons: str | None = None
    d_mlp: int | None = None


def _muted(n_heads: int) -> Tensor:
    return torch.arange(n_heads) % 3 == 0


def _inside(name: str, parent: str) -> bool:
    return name.startswith(f"{parent}.")


def _numbered(name: str) -> str:
    """The outermost numbered module around this one, as "h.0." for "h.0.mlp.2"; or else ""."""
    match = re.match(r"(.*?\.)??\d+\.", name)
    return match[0] if match else ""


class Survey:
    """One recorded pass, in which some heads attend to nothing.

    What it shows doesn't depend on the weights' values, so a model with zeros in it is read rightly.

    Attributes:
        logits: those of the intact model on the probe's prompts.
        no_mlps: why the MLPs weren't found, if they weren't.
    """

    def __init__(self, probe: Probe, logits: Tensor) -> None:
        self.probe, self.logits, self.no_mlps = probe, logits, ""
        self.recording = probe.record(lambda x: x * ~_muted(x.shape[1])[:, None, None].to(x.device))
        self._used = upstream([self.recording.last_node])
        self._model = type(probe.model).__name__
        self._matrices = {c.node_after: c for c in self.recording.calls if c.node_after is not None}

    def call(self, name: str) -> Call:
        return self.recording.of(name)[0]

    def layers(self, heads: Names | None, n_heads: int | None, mlps: Names | None) -> list[Layer]:
        if heads is None:
            counts = {name: len(pattern[0]) for name, pattern in self._projections.items()}
            self._require_all_attention(counts)
        else:
            self._require_heads_outputs(names := self._named("heads", heads))
            counts = {name: self._count(name, n_heads) for name in names}
        blocks = self._blocks(list(counts), siblings=heads is None)
        if heads is None and not blocks:
            raise MixlensError(
                f"this {self._model}'s attention doesn't lie in one list of blocks, once in each: "
                f"{_NAME_THEM}"
            )
        layers = [Layer(block) for block in blocks] or [Layer()] * len(counts)
        for index, (name, count) in enumerate(counts.items()):
            index = next((i for i, block in enumerate(blocks) if _inside(name, block)), index)
            layers[index] = self._with_heads(layers[index], name, count)
        if mlps is not None:
            return self._with_named_mlps(layers, self._named("mlps", mlps))
        if heads is not None:
            self.no_mlps = "wrap wasn't given mlps"
            return layers
        try:
            return [self._with_mlp(layer) for layer in layers]
        except MixlensError as error:
            self.no_mlps = f"{error}: name them with mixlens.wrap(model, mlps=)"
            return layers

    @cached_property
    def _projections(self) -> dict[str, Tensor]:
        """For each softmax, the next matrix whose input is zero just where the muted heads lie."""
        muted = self.recording
        times, projections = [*muted.patterns, sys.maxsize], {}
        for time, later in pairwise(times):
            n_heads = muted.patterns[time].shape[1]
            for call in muted.calls:
                z = self.probe.by_position(call.given)
                if time < call.start < later and z is not None and has_matrix(call.module):
                    heads = None if z.shape[-1] % n_heads else z.unflatten(-1, (n_heads, -1))
                    if heads is not None and not heads[:, :, _muted(n_heads)].any():
                        projections[call.name] = muted.patterns[time]
                        break
        return projections

    def _require_all_attention(self, counts: dict[str, int]) -> None:
        if not counts and not self.recording.patterns:
            raise MixlensError(
                f"no softmax attention ran in this {self._model}: if it has heads, {_NAME_THEM}"
            )
        # A router's softmax can have the shape of one head's pattern.
        several = [pattern for pattern in self.recording.patterns.values() if pattern.shape[1] > 1]
        if not counts or len(counts) < len(several):
            raise MixlensError(
                f"this {self._model}'s heads don't each fill their own part of one projection's "
                f"input: if they should, {_NAME_THEM}"
            )

    def _named(self, option: str, names: Names) -> list[str]:
        """The modules that `names` stands for, each called once, in order, and to some effect."""
        known, matched = [name for name, _ in self.probe.model.named_modules() if name], list[str]()
        for text in [names] if isinstance(names, str) else names:
            pattern = re.compile("[^.]*".join(map(re.escape, text.split("*"))))
            if not (own := list(filter(pattern.fullmatch, known))):
                general = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", n) for n in known)
                raise MixlensError(
                    f"{option}={text!r} names no module of this {self._model}: {suggest(text, general)}"
                )
            matched += own
        for name in matched:
            if (times := len(self.recording.of(name))) != 1:
                raise MixlensError(
                    f"{name} is called {times} times in a forward pass: name in {option} modules "
                    "that are called once"
                )
        for earlier, later in pairwise(matched):
            if self.call(earlier).end > self.call(later).start:
                raise MixlensError(
                    f"{later} doesn't run after {earlier}: give {option} as a list, with one module "
                    "for each layer in the order of the forward pass"
                )
        for name in matched:
            self._require_effect(option, name)
        return matched

    def _require_effect(self, option: str, name: str) -> None:
        call, heads = self.call(name), option == "heads"
        values = call.given if heads else call.output
        if self.probe.by_position(values) is None:
            shape = "no tensor" if values is None else f"the shape {list(values.shape)}"
            raise MixlensError(
                f"{name} {'takes' if heads else 'returns'} {shape} for tokens "
                f"{list(self.probe.tokens.shape)}: name in {option} modules that work on "
                "[batch, pos, width]"
            )
        if (call.node_in if heads else call.node_out) in self._used:
            return
        on = hooks.on_input if heads else hooks.on_output
        spoil = partial(on, module=call.module, change=lambda x: x * torch.nan)
        try:  # NaN passes even through weights that are zero
            logits = self.probe.logits(prepare=spoil)
        except (RuntimeError, AssertionError, ValueError):
            return
        if close(logits, self.logits, dtype_of(self.probe.model)):
            raise MixlensError(
                f"changing {name} doesn't change the model's output: name in {option} modules whose "
                "results are used"
            )

    def _require_heads_outputs(self, names: list[str]) -> None:
        """Each name runs between a softmax and its projection, unless it adds a layer without one."""
        between = {}
        for projection in self._projections:
            end = self.call(projection).start
            start = max((time for time in self.recording.patterns if time < end), default=0)
            between[projection] = [name for name in names if start < self.call(name).start <= end]
        for name in (name for name in names if not any(name in own for own in between.values())):
            beside = [other for other in between if _numbered(other) == _numbered(name) != ""]
            for other in beside or [other for other, own in between.items() if not own]:
                raise MixlensError(
                    f"{name} doesn't take the heads' outputs, which go to {other}: name only such "
                    "modules in heads"
                )

    def _count(self, name: str, n_heads: int | None) -> int:
        seen = len(self._projections[name][0]) if name in self._projections else None
        given = torch.as_tensor(self.call(name).given)
        seen = seen or (given.shape[2] if given.ndim == 4 else None)
        if (count := n_heads or seen) is None:
            raise MixlensError(f"the number of heads before {name} can't be seen: give n_heads")
        if (width := self._by_position(given).shape[-1]) % count:
            raise MixlensError(
                f"{name} takes {width} numbers at each position, which {count} heads can't share "
                "equally: check n_heads, and that heads names the attention's output projections"
            )
        if seen not in (None, 1, count):
            raise MixlensError(
                f"n_heads is {count}, but {seen} heads attend before {name}: give that"
            )
        return count

    def _blocks(self, names: list[str], *, siblings: bool) -> list[str]:
        """The modules, side by side in one parent, that hold one of `names` each."""
        paths = [name.split(".") for name in names]
        numbered = [i for i, word in enumerate(paths[0]) if word.isdigit()]
        differing = [i for i, words in enumerate(zip(*paths, strict=False)) if len(set(words)) > 1]
        if not (levels := differing or numbered) or min(map(len, paths)) <= levels[0] + 1:
            return []
        blocks = [".".join(path[: levels[0] + 1]) for path in paths]
        if len(set(blocks)) < len(blocks):
            return []
        if siblings and paths[0][levels[0]].isdigit():
            parent = blocks[0].rpartition(".")[0]
            blocks = [c.name for c in self.recording.calls if c.name.rpartition(".")[0] == parent]
        covered = all(any(_inside(name, block) for block in blocks) for name in names)
        return blocks if covered and all(len(self.recording.of(b)) == 1 for b in blocks) else []

    def _with_heads(self, layer: Layer, name: str, n_heads: int) -> Layer:
        projection = self.call(name)
        around = [c for c in self.recording.calls if c.holds(projection) and c is not projection]
        # BERT's projection lies in a module of its own, beside the one that attends.
        attention, inside = around[-1] if around else None, list[Tensor]()
        for call in reversed(around):
            if inside := [
                p for t, p in self.recording.patterns.items() if call.start < t < call.end
            ]:
                attention = call
                break
        length = self.probe.tokens.shape[1]
        whole = len(inside) == 1 and inside[0].shape[1] == n_heads and name in self._projections
        if whole and inside[0].shape[3] != length:  # only a sink may follow the keys
            whole = inside[0].shape[3] == length + 1 and not inside[0][..., :length].triu(1).any()
        width = self._by_position(projection.given).shape[-1]
        written = None if layer.block is None else self._writes(layer.block, {name})
        return replace(
            layer,
            heads=name,
            n_heads=n_heads,
            d_head=width // n_heads,
            attention=None if attention is None else attention.name,
            patterns=whole,
            attn_out=written,
        )

    def sources(self, node: Any, block: str) -> set[str]:
        """Going back from a node in a block, the first matrices; "" is the block's own input."""
        start = self.call(block).node_in
        reached = upstream([node], lambda each: each is start or each in self._matrices)
        names = {self._matrices[each].name for each in reached - {start} if each in self._matrices}
        own = {name for name in names if _inside(name, block)}
        return own | {""} if start in reached else own

    def _writes(self, block: str, matrices: set[str]) -> str | None:
        """The last module whose output comes from just these matrices, without the stream."""
        own = [call for call in self.recording.calls if _inside(call.name, block)]
        for call in sorted(own, key=lambda call: -call.end):
            if (
                self.probe.by_position(call.output) is not None
                and self.sources(call.node_after or call.node_out, block) == matrices
                and len(self.recording.of(call.name)) == 1
            ):
                return call.name
        return None

    def _with_mlp(self, layer: Layer) -> Layer:
        """The MLP is the branch of the block that writes to its output and mixes no positions."""
        block = str(layer.block)
        if "" not in (writers := self.sources(self.call(block).node_out, block)):
            raise MixlensError(f"no residual stream was seen to pass through {block}")
        children: dict[str, set[str]] = {}
        for name in sorted(writers - {"", layer.heads}):
            children.setdefault(self._branch(layer, name), set()).add(name)
        if len(children) > 1 or layer.heads is None:
            children = {child: own for child, own in children.items() if not self._mixes(child)}
        if not children:
            return layer
        # A lone matrix beside an MLP, as for Gemma's per-layer embeddings, may be no part of it.
        larger = [child for child in children if "in_features" not in vars(self.call(child).module)]
        for chosen in (list(children), larger):
            matrices = {name for child in chosen for name in children[child]}
            if matrices and (written := self._writes(block, matrices)):
                own = replace(layer, mlp=chosen[0] if len(chosen) == 1 else None, mlp_out=written)
                return self._with_neurons(own, matrices)
        ends = [self._writes(block, children[child]) for child in children]
        if len(ends) == 2 and None not in ends:
            beside, last = sorted(map(str, ends), key=lambda name: self.call(name).end)
            if self._add_up(beside, last):
                return replace(layer, mlp_out=last, mlp_beside=beside)
        raise MixlensError(f"no one module returns the MLP's output ({brief(sorted(children))})")

    def _branch(self, layer: Layer, matrix: str) -> str:
        """The outermost module around a matrix that is less than its whole block."""
        block, own = self.call(str(layer.block)), self.call(matrix)
        for call in self.recording.calls:
            if block.holds(call) and call.holds(own):
                ends = (call.given, block.given), (call.output, block.output)
                whole = all(
                    a is b or (a is not None and b is not None and a.equal(b)) for a, b in ends
                )
                if not whole and not (layer.heads and call.holds(self.call(layer.heads))):
                    return call.name
        return matrix

    def _add_up(self, first: str, second: str) -> bool:
        """Whether only the sum of two outputs matters, as of routed and shared experts."""
        pair = self.call(first), self.call(second)
        if len({torch.as_tensor(call.output).numel() for call in pair}) > 1:
            return False
        moved: list[Tensor] = []

        def prepare(stack: ExitStack) -> None:
            hooks.on_output(stack, pair[0].module, hooks.keeping(moved))
            hooks.on_output(stack, pair[0].module, torch.zeros_like)
            hooks.on_output(stack, pair[1].module, lambda x: x + moved[0].reshape(x.shape))

        logits = self.probe.logits(prepare=prepare)
        return close(logits, self.logits, dtype_of(self.probe.model))

    def _mixes(self, name: str) -> bool:
        """Whether a module reads other positions, as a state-space layer does."""
        call = self.call(name)
        if any(isinstance(module, nn.Conv1d) for module in call.module.modules()):
            return True

        def later_outputs(sign_of_first: int) -> Tensor:
            given = torch.as_tensor(call.given).clone(memory_format=torch.contiguous_format)
            self._by_position(given)[:, 0] *= sign_of_first
            with self.probe.trial() as stack:
                hooks.on_input(stack, call.module, lambda _: given)
                output = call.module(*call.arguments[0], **call.arguments[1])
            return self._by_position(hooks.first_tensor(output))[:, 1:]

        with suppress(Exception):
            return not close(later_outputs(-1), later_outputs(1), dtype_of(self.probe.model))
        raise MixlensError(f"it isn't clear whether {name} is an MLP")

    def _by_position(self, values: Any) -> Tensor:
        values = values.transpose(0, 1) if self.probe.is_sequence_first(values) else values
        return torch.reshape(values, (*self.probe.tokens.shape[:2], -1))

    def _with_neurons(self, layer: Layer, matrices: set[str]) -> Layer:
        calls = [call for name in matrices for call in self.recording.of(name)]
        if len(calls) != 1 or (post := self.probe.by_position(calls[0].given)) is None:
            return layer
        linear = "in_features" in vars(calls[0].module) or hasattr(calls[0].module, "nf")
        return replace(layer, neurons=calls[0].name, d_mlp=post.shape[-1]) if linear else layer

    def _with_named_mlps(self, layers: list[Layer], names: list[str]) -> list[Layer]:
        if len(names) != len(layers):
            raise MixlensError(
                f"mlps names {len(names)} modules, but there are {len(layers)} layers: name one in each"
            )
        named = []
        for index, (layer, name) in enumerate(zip(layers, names, strict=True)):
            call, own = self.call(name), replace(layer, mlp=name, mlp_out=name)
            if layer.heads is not None and call.holds(self.call(layer.heads)):
                raise MixlensError(f"{name} holds the attention too: name the MLPs alone in mlps")
            beside = self.call(layer.heads or name)
            wide, d_model = (torch.as_tensor(each.output).shape[-1] for each in (call, beside))
            if wide != d_model and has_matrix(beside.module):
                raise MixlensError(
                    f"{name} returns {wide} numbers at each position, and attention {d_model}: name in "
                    "mlps the modules whose outputs are added to the residual stream"
                )
            later = [self.call(other.heads).start for other in layers[index + 1 :] if other.heads]
            earlier = [self.call(other.heads).end for other in layers[:index] if other.heads]
            if not max(earlier, default=0) < call.start < min(later, default=torch.inf):
                raise MixlensError(f"{name} doesn't run in layer {index}: check the order of mlps")
            if layer.block is not None and _inside(name, layer.block):
                if "" in (matrices := self.sources(call.node_after or call.node_out, layer.block)):
                    raise MixlensError(
                        f"{name} returns the residual stream with its own output: name in mlps the "
                        "MLP's last linear layer"
                    )
                own = self._with_neurons(own, matrices)
            named.append(own)
        return named
