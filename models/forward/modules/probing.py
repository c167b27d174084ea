"""Trial passes on a few tokens, which show what a module's parts do."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mixlens.errors import MixlensError, first_line
from mixlens.models.forward.modules import hooks
from mixlens.models.forward.modules.hooks import Attentions
from mixlens.models.precision import Widening, dtype_of, full_precision, needs_widening

# Lengths that few other axes have come first, so that an axis is known by its size.
_LENGTHS = (7, 11, 5, 3, 2)
_LONGEST = 4096


def _rows(length: int) -> range:
    """Never as many as there are positions, so that the two axes can be told apart."""
    return range(3 if length != 3 else 4)


def logits_of(model: nn.Module, tokens: Tensor, options: Mapping[str, Any]) -> Tensor:
    """What the model returns: logits, or a tuple, a mapping or an object that has them."""
    if tokens.is_floating_point():
        tokens = tokens.to(dtype_of(model))
    output = model(tokens.clone(), **options)
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    logits = hooks.first_tensor(output if named is None else named)
    if logits is None:
        raise MixlensError(
            f"the model returned a {type(output).__name__} without logits: give one with its output "
            "layer, such as an AutoModelForCausalLM"
        )
    return logits


def require_positions(logits: Tensor, tokens: Tensor) -> Tensor:
    if logits.ndim != 3 or logits.shape[:2] != tokens.shape[:2]:
        message = (
            f"a predictor must map tokens {list(tokens.shape)} to logits [batch, pos, vocab], "
            f"but this one returned {list(logits.shape)}"
        )
        if logits.shape[:-1] in (tokens.shape[:1], (len(tokens), 1)):
            message += ": make its forward return all positions, and not only the last"
        raise MixlensError(message)
    return logits


def close(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    """Equal up to the rounding of a model in this precision."""
    a = a.detach().to(torch.promote_types(a.dtype, torch.float32))
    b = b.detach().to(a.device).to(a.dtype)
    size = float(b.nan_to_num(0, 0, 0).abs().max())
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps) * size
    return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True)


def has_matrix(module: nn.Module) -> bool:
    """Whether it is a linear layer of any kind, or computes with matrices of its own."""
    own = module.parameters(recurse=False)
    return "in_features" in vars(module) or any(weight.ndim > 1 for weight in own)


def uncompiled() -> AbstractContextManager[object]:
    """Compiled code runs as plain Python, since it would skip the hooks that are added later."""
    nothing_compiled = "torch._dynamo" not in sys.modules  # importing it takes seconds
    return nullcontext() if nothing_compiled else torch.compiler.set_stance("force_eager")


class Setup:
    """What each pass of a model needs around it, worked out once since that walks all modules."""

    def __init__(self, model: nn.Module) -> None:
        # A `TransformerBridge` doesn't list all of the modules that it runs.
        inner = vars(model).get("original_model", model)
        self.modules = list(dict.fromkeys([*model.modules(), *inner.modules()]))
        self._rotary = [each for each in self.modules if "original_max_seq_len" in vars(each)]
        self._eager, self._widens = list(with_inexact_kernels(inner)), needs_widening(model)

    @contextmanager
    def running(self) -> Iterator[ExitStack]:
        """A pass in eval mode and in at least float32. The stack takes its hooks."""
        with ExitStack() as stack, uncompiled(), full_precision():
            training = [module for module in self.modules if module.training]
            stack.callback(_set_training, training, True)
            _set_training(training, False)
            for module in self._rotary:
                hooks.with_fresh_rotary(stack, module)
            for config in self._eager:
                hooks.with_eager_attention(stack, config)
            with Widening() if self._widens else nullcontext(), ExitStack() as of_pass:
                yield of_pass


def _set_training(modules: Iterable[nn.Module], mode: bool) -> None:
    for module in modules:
        vars(module)["training"] = mode


def running(model: nn.Module) -> AbstractContextManager[ExitStack]:
    return Setup(model).running()


def with_inexact_kernels(model: nn.Module) -> Iterator[Any]:
    """The Hugging Face configs whose kernel of attention can't compute what eager attention does.

    SDPA has no soft cap and no sinks, some versions don't give it GPT-2's unusual scales, and
    FlashAttention has no float32.
    """
    modules = [module for module in model.modules() if "config" in vars(module)]
    beyond_sdpa = any(
        vars(module).get("attn_logit_softcapping")
        or "sinks" in module._parameters
        or vars(module).get("scale_attn_by_inverse_layer_idx")
        or vars(module).get("scale_attn_weights") is False
        for module in modules
    )
    for config in {id(module.config): module.config for module in modules}.values():
        kernel = str(getattr(config, "_attn_implementation", ""))
        if (kernel == "sdpa" and beyond_sdpa) or ("flash" in kernel and needs_widening(model)):
            yield config


@dataclass(eq=False)
class Call:
    """One call of a submodule. `start` and `end` give the order of events.

    Attributes:
        length: of the tuple that it returned; 0 for a tensor.
        node_in, node_out: where its input and output lie in the graph of the backward pass.
        node_after: where those who read a matrix's output meet that graph.
    """

    name: str
    module: nn.Module
    start: int
    given: Tensor | None
    node_in: Any
    arguments: tuple[Any, Any]
    end: int = 0
    output: Tensor | None = None
    length: int = 0
    node_out: Any = None
    node_after: Any = None

    def holds(self, other: "Call") -> bool:
        return self.start <= other.start and other.end <= self.end


@dataclass
class Recording:
    """All calls of one pass in the order of their starts, and the patterns by their times."""

    calls: list[Call] = field(default_factory=list)
    patterns: dict[int, Tensor] = field(default_factory=dict)
    last_node: Any = None
    by_name: dict[str, list[Call]] = field(default_factory=dict)

    def of(self, name: str) -> list[Call]:
        return self.by_name.get(name, [])


def upstream(nodes: Iterable[Any], is_end: Callable[[Any], bool] = lambda _: False) -> set[Any]:
    """These nodes of a backward graph, and all that they were computed from, up to the ends."""
    todo, reached = list(nodes), set()
    while todo:
        if (node := todo.pop()) is not None and node not in reached:
            reached.add(node)
            if not is_end(node):
                todo += [earlier for earlier, _ in node.next_functions]
    return reached


@dataclass(frozen=True)
class Probe:
    """A model and a few prompts that it takes."""

    model: nn.Module
    tokens: Tensor
    options: Mapping[str, Any]

    @contextmanager
    def trial(self) -> Iterator[ExitStack]:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), running(self.model) as stack:
            hooks.without_hooks(stack, self.model)
            yield stack

    def logits(
        self, tokens: Tensor | None = None, prepare: Callable[[ExitStack], object] | None = None
    ) -> Tensor:
        with self.trial() as stack:
            stack.enter_context(Attentions(self.model.modules(), *self.tokens.shape[:2]))
            if prepare is not None:
                prepare(stack)
            return logits_of(self.model, self.tokens if tokens is None else tokens, self.options)

    def record(self, edit: Callable[[Tensor], Tensor]) -> Recording:
        """A pass with this `edit` of all attention patterns, and its backward graph."""
        recording, clock, under_way = Recording(), count(1), list[Call]()
        graph = not any(map(torch.is_inference, self.model.parameters()))

        def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            given = hooks.main_input(args, kwargs)[1]
            copy, node = (None, None) if given is None else (given.detach().clone(), given.grad_fn)
            under_way.append(Call(name, module, next(clock), copy, node, (args, kwargs)))
            recording.calls.append(under_way[-1])
            recording.by_name.setdefault(name, []).append(under_way[-1])

        def after(module: nn.Module, _args: Any, returned: Any) -> Any:
            call, output = under_way.pop(), hooks.first_tensor(returned)
            call.end = next(clock)
            if output is None:
                return None
            call.output, call.node_out = output.detach().clone(), output.grad_fn
            call.length = 0 if returned is output else len(returned)
            if not (has_matrix(module) and output.is_floating_point() and torch.is_grad_enabled()):
                return None
            # A copy is a node of its own, even with frozen weights or a later change in place.
            output = (output if output.requires_grad else output.detach().requires_grad_()).clone()
            call.node_after = output.grad_fn
            return hooks.with_first(returned, output)

        def see(pattern: Tensor) -> Tensor:
            recording.patterns[next(clock)] = pattern.detach().clone()
            return edit(pattern)

        # The graph is only walked, so it needn't keep the tensors for a backward pass.
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        with self.trial() as stack, torch.set_grad_enabled(graph), unsaved:
            for name, module in self.model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(before, name)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(after))
            stack.enter_context(Attentions(self.model.modules(), *self.tokens.shape[:2])).edit = see
            recording.last_node = logits_of(self.model, self.tokens, self.options).grad_fn
        return recording

    def by_position(self, values: Tensor | None) -> Float[Tensor, "batch pos width"] | None:
        """`values`, if they begin with the batch and the positions, in any order or as one axis."""
        rows, length = self.tokens.shape[:2]
        if values is None or values.ndim < 2 or not values.is_floating_point():
            return None
        values = values.transpose(0, 1) if self.is_sequence_first(values) else values
        apart = values.ndim > 2 and values.shape[:2] == (rows, length)
        return values.reshape(rows, length, -1) if apart or len(values) == rows * length else None

    def is_sequence_first(self, values: Tensor | None) -> bool:
        """Whether `values` are `[pos, batch, ...]`, as torch's own layers have them by default."""
        rows, length = self.tokens.shape[:2]
        return values is not None and values.ndim > 2 and values.shape[:2] == (length, rows)


def probe_for(model: nn.Module, example: Tensor | None, n_ctx: int) -> tuple[Probe, Tensor]:
    """The first prompts that the model takes, and its logits on them."""
    device, errors = next(model.parameters(), torch.empty(0)).device, []
    for tokens in _guesses(model, n_ctx) if example is None else [_varied(example)]:
        probe = Probe(model, tokens.to(device), {})
        try:
            return probe, require_positions(probe.logits(), tokens)
        except Exception as error:  # the model's own code may raise anything
            errors.append(error if isinstance(error, MixlensError) else first_line(error))
    for refusal in errors:
        if isinstance(refusal, MixlensError):
            raise refusal
    advice = "give wrap an example of its input" if example is None else "check the example"
    raise MixlensError(
        f"this {type(model).__name__} failed on a trial input ({errors[0]}): {advice}"
    )


def _varied(example: Tensor) -> Tensor:
    """Different rows of the example's length."""
    rows = _rows(example.shape[1])
    return torch.stack([example[row % len(example)].roll(row, dims=0) for row in rows])


def _guesses(model: nn.Module, n_ctx: int) -> Iterator[Tensor]:
    """Tokens and then real numbers: short, and then as long as some table of positions."""
    modules = list(model.modules())
    sizes = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
    features = [module.in_features for module in modules if isinstance(module, nn.Linear)]
    axes = {size for table in (*model.parameters(), *model.buffers()) for size in table.shape}
    lengths = dict.fromkeys([*_LENGTHS, *sorted(n for n in axes if 1 < n <= _LONGEST), n_ctx])
    generator = torch.Generator().manual_seed(0)
    # The first ids are often padding or other special tokens.
    low, high = (4, min(sizes[0], 32)) if sizes and min(sizes) > 8 else (0, 2)
    for length in (n for n in lengths if n <= min(n_ctx, _LONGEST)):
        places = torch.arange(length, device="cpu")
        rows = [places * (places + 1) // 2 + row * (places + 1) for row in _rows(length)]
        yield low + torch.stack(rows) % (high - low)
        for width in dict.fromkeys(features[:1] + features[-1:]):
            yield torch.randn(len(rows), length, width, generator=generator, device="cpu")
