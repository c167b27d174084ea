"""Giving each head and MLP of a module an input of its own."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mixlens.errors import MixlensError, first_line
from mixlens.models.forward.backend import Site, StopPass
from mixlens.models.forward.modules import hooks
from mixlens.models.forward.modules.hooks import Attentions, Change
from mixlens.models.forward.modules.layout import Layout
from mixlens.models.forward.modules.linear import affine
from mixlens.models.forward.modules.probing import Probe, close, logits_of

INPUTS = ("q_input", "k_input", "v_input", "mlp_in")
_ADVICE = "patch or knock out whole heads and MLPs instead"


class Columns(NamedTuple):
    """Where in the output of one projection a layer's queries, keys or values lie."""

    projection: str
    indices: Int[Tensor, "head d_head"]


class Inputs:
    """The edits at `INPUTS`. Trial passes on first use find the columns, and check the edits."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._submodule, self._layout = module.get_submodule, layout
        self._probe = Probe(module, layout.tokens, layout.options)
        self._weights: dict[Site, tuple[Tensor, Tensor]] = {}

    @property
    def reason(self) -> str | None:
        """Why this model has none of these sites, if it hasn't."""
        kept = self._layout.verified
        if INPUTS not in kept:
            try:
                with torch.inference_mode(False):
                    kept[INPUTS] = self._checked(self._located())
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's own code may raise anything
                kept[INPUTS] = first_line(error)
        return kept[INPUTS] if isinstance(kept[INPUTS], str) else None

    def lacks(self, site: Site) -> str | None:
        reason = self.reason or self._hooked(site)
        return reason and f"{reason}: {_ADVICE}"

    def _hooked(self, site: Site) -> str | None:
        """A user's hook inside the norm or a projection would miss the edited inputs."""
        readers = self._layout.readers[site.layer]
        if site.kind == "mlp_in" and not readers.shared_norm:
            return None
        if readers.norm and hooks.has_hooks(self._submodule(readers.norm)):
            return f"{readers.norm} has a hook, which can't see an input for each head"
        for name, _ in readers.projections:
            module = self._submodule(name)
            if module._forward_pre_hooks or any(map(hooks.has_hooks, module.children())):
                return f"{name} has a hook, which can't see an input for each head"
        return None

    @property
    def columns(self) -> dict[Site, Columns]:
        """Only where there is no `reason`."""
        return self._layout.verified[INPUTS]  # type: ignore[no-any-return]

    def attach(self, stack: ExitStack, shape: tuple[int, int], site: Site, edit: Change) -> None:
        """Add the hooks that make one edit, on prompts of this `shape`."""
        self._attach(stack, shape, self.columns, site, edit)

    def _attach(
        self,
        stack: ExitStack,
        shape: tuple[int, ...],
        columns: dict[Site, Columns],
        site: Site,
        edit: Change,
    ) -> None:
        readers, streams = self._layout.readers[site.layer], list[Tensor]()
        # `forward` runs none of the norm's hooks, such as the one that keeps the stream.
        norm = self._submodule(readers.norm).forward if readers.norm else torch.clone

        def keep(x: Tensor) -> Tensor:
            streams.append(x.reshape(*shape, -1))
            return x

        def into_mlp(x: Tensor) -> Tensor:
            new = norm(edit(streams.pop())) if readers.shared_norm else edit(x.reshape(*shape, -1))
            return new.reshape(x.shape)

        def project(_module: nn.Module, _args: object, output: Tensor) -> Tensor:
            each = edit(streams.pop()[:, :, None].expand(-1, -1, len(weight), -1))
            normed = norm(each.flatten(1, 2)).reshape(each.shape).to(weight)
            new = torch.einsum("bphd,hde->bphe", normed, weight) + bias
            index, whole = columns[site].indices.flatten(), output.reshape(*shape, -1)
            return whole.index_copy(2, index.to(whole.device), new.flatten(2)).reshape(output.shape)

        if site.kind != "mlp_in" or readers.shared_norm:
            hooks.on_input(stack, self._submodule(readers.norm or readers.projections[0][0]), keep)
        if site.kind == "mlp_in":
            hooks.on_input(stack, self._submodule(str(readers.mlp)), into_mlp)
            return
        weight, bias = self._by_head(site, columns)
        # A user's hook on the projection's output lies downstream of its input, so it comes second.
        projection = self._submodule(columns[site].projection)
        stack.enter_context(projection.register_forward_hook(project, prepend=True))

    def _by_head(
        self, site: Site, columns: dict[Site, Columns]
    ) -> tuple[Float[Tensor, "head d_model d_head"], Float[Tensor, "head d_head"]]:
        if site not in self._weights:
            name, cfg = columns[site].projection, self._layout.shape
            with ExitStack() as stack, torch.inference_mode(False):
                hooks.without_hooks(stack, self._submodule(name))
                weight, bias = affine(self._submodule(name), cfg.d_model, cfg.dtype)
                for other, (projection, index) in columns.items():
                    if projection == name:
                        self._weights[other] = (
                            weight[:, index].movedim(1, 0).contiguous(),
                            bias[index],
                        )
        return self._weights[site]

    def _located(self) -> dict[Site, Columns]:
        """Put NaN into the projections' outputs at the first position, and see where it reaches z.

        Each stretch of d_head columns gets two prompts: one with NaN in its first column, and one
        with NaN in all. This needs no list of the layouts of fused projections, and no weights.
        """
        layout, cfg = self._layout, self._layout.shape
        if cfg.not_additive:
            raise MixlensError(cfg.not_additive)
        if layout.sequence_first:
            raise MixlensError("this model's layers work on [pos, batch, width]")
        group = cfg.n_heads // (cfg.n_key_value_heads or cfg.n_heads)
        stretches: dict[int, list[tuple[str, int]]] = {}
        for number, (layer, own) in enumerate(zip(layout.layers, layout.readers, strict=True)):
            if not own.projections or own.n_key_value_heads * group != layer.n_heads:
                raise MixlensError(
                    f"the queries, keys and values of {layer.block} don't come straight from linear "
                    "layers of their own, after at most a norm, as in its other layers"
                    if own.projections
                    else f"no linear layers make just the queries, keys and values of {layer.block} "
                    "from the stream or its norm"
                )
            if layer.mlp_out and not own.mlp:
                raise MixlensError(f"no module takes the stream for the MLP of {layer.block} alone")
            starts = ((name, range(0, width, layer.d_head)) for name, width in own.projections)
            stretches[number] = [(name, start) for name, each in starts for start in each]
        tokens = layout.tokens[[0] * 2 * max(map(len, stretches.values()))]
        reached: dict[int, Tensor] = {}

        def spoil(number: int, name: str, output: Tensor) -> Tensor:
            spoilt = output.reshape(*tokens.shape[:2], -1).clone()
            for row, (projection, start) in enumerate(stretches[number]):
                if projection == name:
                    spoilt[2 * row, 0, start] = torch.nan
                    spoilt[2 * row + 1, 0, start : start + layout.layers[number].d_head] = torch.nan
            return spoilt.reshape(output.shape)

        def see(number: int, z: Tensor) -> Tensor:
            heads = z.reshape(*tokens.shape[:2], layout.layers[number].n_heads, -1)
            reached[number] = heads.isnan().cpu()
            if len(reached) == cfg.n_layers:
                raise StopPass
            return z.nan_to_num(0)

        attentions = Attentions(self._probe.model.modules(), *tokens.shape[:2])
        with self._probe.trial() as stack, suppress(StopPass):
            # Attention is computed plainly, since a fused kernel may drop a NaN.
            stack.enter_context(attentions).edit = torch.clone
            for number, layer in enumerate(layout.layers):
                for name, _ in layout.readers[number].projections:
                    hooks.on_output(stack, self._submodule(name), partial(spoil, number, name))
                hooks.on_input(stack, self._submodule(str(layer.heads)), partial(see, number))
            logits_of(self._probe.model, tokens, layout.options)

        columns = {}
        for number, layer in enumerate(layout.layers):
            pairs = zip(reached[number].unflatten(0, (-1, 2)), stretches[number], strict=False)
            roles = {_role(*pair): stretch for pair, stretch in pairs}
            for kind, size in zip(INPUTS[:3], (1, group, group), strict=True):
                heads = (tuple(range(h, h + size)) for h in range(0, layer.n_heads, size))
                places = [roles.get((kind, each), ("", 0)) for each in heads]
                if len(names := {name for name, _ in places}) > 1 or "" in names:
                    raise MixlensError(
                        f"the heads of {layer.block} mix their queries, keys or values, as a norm "
                        "over all heads does"
                    )
                index = torch.tensor([range(start, start + layer.d_head) for _, start in places])
                columns[Site(kind, number)] = Columns(names.pop(), index)  # type: ignore[arg-type]
        return columns

    def _checked(self, columns: dict[Site, Columns]) -> dict[Site, Columns]:
        """Give every input the stream of another prompt. All must then write what they do there."""
        layout, probe, dtype = self._layout, self._probe, self._layout.shape.dtype
        recording, shape = probe.record(torch.clone), probe.tokens.shape[:2]
        # Projecting head by head rounds otherwise than the model does.
        coarse = dtype if dtype == torch.bfloat16 else torch.float16

        def other(name: str | None, side: str) -> Tensor:
            values: Tensor = getattr(recording.of(str(name))[0], side)
            return values.reshape(*shape, -1).roll(1, dims=0)

        def given(stream: Tensor, x: Tensor) -> Tensor:
            return stream if x.ndim == 3 else stream[:, :, None].expand_as(x)

        def expect(name: str | None, expected: Tensor, x: Tensor) -> Tensor:
            if not close(x.reshape(expected.shape), expected, coarse):
                raise MixlensError(f"{name} depends on more than the inputs that edges lead to")
            return expected.reshape(x.shape)

        def prepare(stack: ExitStack) -> None:
            for number, (layer, own) in enumerate(zip(layout.layers, layout.readers, strict=True)):
                stream = other(layer.block, "given")
                for kind in INPUTS[: 3 + bool(layer.mlp_out)]:
                    late = kind == "mlp_in" and not own.shared_norm
                    edit = partial(given, other(own.mlp, "given") if late else stream)
                    self._attach(stack, shape, columns, Site(kind, number), edit)  # type: ignore[arg-type]
                names = [*(name for name, _ in own.projections), layer.heads, layer.mlp_out]
                for name in filter(None, names):
                    check = partial(expect, name, other(name, "output"))
                    hooks.on_output(stack, self._submodule(name), check)
                # The block adds that to its own prompt's stream, which is put back for the next one.
                call, block = recording.of(str(layer.block))[0], self._submodule(str(layer.block))
                total = call.given - stream + other(layer.block, "output")  # type: ignore[operator]
                hooks.on_output(stack, block, partial(expect, layer.block, total))
                hooks.on_output(stack, block, call.output.to)  # type: ignore[union-attr]

        probe.logits(prepare=prepare)
        return columns


def _role(
    one: Bool[Tensor, "pos head d_head"], whole: Bool[Tensor, "pos head d_head"]
) -> tuple[str, tuple[int, ...]]:
    """What a stretch of columns is, and of which heads, from where its NaNs reached z.

    A query's stays at its position. A key's fills its heads, and a value's keeps to its column.
    """
    kind = "q_input" if not whole[1:].any() else "k_input" if one.equal(whole) else "v_input"
    alike = one.any(dim=2).equal(whole.any(dim=2))
    return kind if alike else "", tuple(whole.any(dim=2).any(dim=0).nonzero()[:, 0].tolist())
