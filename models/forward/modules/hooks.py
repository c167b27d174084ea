"""Changing what a module takes, returns or does, until an `ExitStack` closes."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

Change = Callable[[Tensor], Tensor]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def first_tensor(value: Any) -> Tensor | None:
    """A tensor itself, or the one that a tuple or a list begins with."""
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, Tensor) else None


def with_first(value: Any, tensor: Tensor) -> Any:
    if isinstance(value, Tensor):
        return tensor
    items = [tensor, *value[1:]]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def main_input(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[str | None, Tensor | None]:
    """A call's first argument, or else the keyword and the value of its first real-valued tensor."""
    if args:
        return None, args[0] if isinstance(args[0], Tensor) else None
    real = (
        k for k, value in kwargs.items() if torch.is_tensor(value) and value.is_floating_point()
    )
    key = "hidden_states" if "hidden_states" in kwargs else next(real, None)
    return key, None if key is None else kwargs[key]


def on_input(stack: ExitStack, module: nn.Module, change: Change) -> None:
    """Like `on_output`, this runs after the hooks that the module has already."""

    def hook(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key, given = main_input(args, kwargs)
        if given is None:
            return None
        new = change(given)
        return ((new, *args[1:]), kwargs) if key is None else (args, kwargs | {key: new})

    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))


def on_output(stack: ExitStack, module: nn.Module, change: Change) -> None:
    def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
        tensor = first_tensor(output)
        return None if tensor is None else with_first(output, change(tensor))

    stack.enter_context(module.register_forward_hook(hook))


def keeping(copies: list[Tensor]) -> Change:
    """A change that only adds a copy of what it sees to a list."""

    def keep(x: Tensor) -> Tensor:
        copies.append(x.clone())
        return x

    return keep


def set_for_now(stack: ExitStack, table: dict[str, Any], key: str, value: Any) -> None:
    """Set an entry of a module's `vars` or buffers."""
    if key in table:
        stack.callback(table.__setitem__, key, table[key])
    else:
        stack.callback(table.pop, key)
    table[key] = value


def skip(stack: ExitStack, module: nn.Module, length: int, output: Callable[[], Tensor]) -> None:
    """The module returns `output()` without running, in a tuple of this `length` unless that is 0."""

    def forward(*_args: Any, **_kwargs: Any) -> Any:
        return (output(), *[None] * (length - 1)) if length else output()

    set_for_now(stack, vars(module), "forward", forward)


def with_frozen_weights(stack: ExitStack, modules: Iterable[nn.Module]) -> None:
    """No gradient reaches the weights, and a pass keeps nothing to compute one."""
    for module in modules:
        for name, weight in module._parameters.items():
            if weight is not None and weight.requires_grad:
                set_for_now(stack, module._parameters, name, weight.detach())


def is_of_user(hook: Any) -> bool:
    """Transformers leaves hooks of its own on a model, and a bridge's blocks hook their norms."""
    own = ("transformers.", "transformer_lens.model_bridge.generalized_components.block")
    return not str(getattr(hook, "__module__", "")).startswith(own)


def has_hooks(model: nn.Module) -> bool:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    tables = (getattr(module, name) for module in model.modules() for name in _HOOKS)
    return any(is_of_user(hook) for table in tables for hook in table.values())


def without_hooks(stack: ExitStack, model: nn.Module) -> None:
    """A user's hook may keep what it sees, so it gets no made-up tokens. Torch's own stay on."""
    for module in model.modules():
        for name in _HOOKS:
            table = getattr(module, name)
            kept = [item for item in table.items() if type(item[1]).__module__.startswith("torch.")]
            if len(kept) < len(table):
                set_for_now(stack, vars(module), name, type(table)(kept))


def with_eager_attention(stack: ExitStack, config: Any) -> None:
    """The modules that have this Hugging Face config compute attention by a plain softmax."""
    set_for_now(stack, vars(config), "_attn_implementation_internal", "eager")


def with_fresh_rotary(stack: ExitStack, module: nn.Module) -> None:
    """Hugging Face's dynamic rotary scaling remembers the longest prompt so far. Let it forget."""
    for table in (vars(module), module._buffers):
        stack.callback(table.update, dict(table))
        stack.callback(table.clear)
    for key in vars(module):
        if key.endswith("max_seq_len_cached"):
            vars(module)[key] = module.original_max_seq_len
    for key, original in list(module._buffers.items()):
        if key.endswith("original_inv_freq"):
            module._buffers[key.replace("original_", "")] = original


_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)

PatternEdit = Callable[[Float[Tensor, "batch head query key"]], Tensor]


class Attentions(TorchFunctionMode):
    """While `edit` is set, it gets each softmax whose shape is that of attention on these prompts.

    `nn.MultiheadAttention` uses only the weights of its `out_proj`. Here it calls that module, so
    that hooks on it run.
    """

    def __init__(self, modules: Iterable[nn.Module], batch: int, length: int) -> None:
        super().__init__()
        self.edit: PatternEdit | None = None
        self._batch, self._length = batch, length
        self._multi_head = {
            id(module.out_proj.weight): module
            for module in modules
            if isinstance(module, nn.MultiheadAttention)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return self._projected(_MULTI_HEAD.bind(*args, **kwargs).arguments)
        if self.edit is not None and func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        result = func(*args, **kwargs)
        return self._edited(result) if self.edit is not None and func in _SOFTMAXES else result

    def _edited(self, weights: Tensor) -> Tensor:
        shape, batch, length = weights.shape, self._batch, self._length
        rows = (len(shape) == 3 and shape[0] % batch == 0) or (
            len(shape) == 4 and shape[0] == batch
        )
        if self.edit is None or not rows or shape[-2] != length or shape[-1] < length:
            return weights
        return self.edit(weights.reshape(batch, -1, *shape[-2:])).reshape(shape)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """`scaled_dot_product_attention`, with its pattern in sight."""
        if enable_gqa:
            group = query.shape[-3] // key.shape[-3]
            key, value = (each.repeat_interleave(group, dim=-3) for each in (key, value))
        exact = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(exact) @ key.to(exact).mT
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=key.device).tril()
        if attn_mask is not None:
            boolean = attn_mask.dtype == torch.bool
            scores = scores.where(attn_mask, -torch.inf) if boolean else scores + attn_mask
        pattern = scores.softmax(dim=-1).where(~scores.isneginf().all(dim=-1, keepdim=True), 0)
        return (self._edited(pattern) @ value.to(exact)).to(value.dtype)

    def _projected(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        weight = arguments["out_proj_weight"]
        if (module := self._multi_head.get(id(weight))) is None:
            return F.multi_head_attention_forward(**arguments)
        eye = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
        unprojected: dict[str, Any] = arguments | {"out_proj_weight": eye, "out_proj_bias": None}
        z, weights = F.multi_head_attention_forward(**unprojected)
        return module.out_proj(z.transpose(0, 1)).transpose(0, 1), weights


_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def state_of(model: nn.Module) -> list[Any]:
    """Its modules, the versions of its weights, and the plain settings of modules and configs.

    A change of weights through `.data` doesn't show. The list keeps no part of the model alive.
    """
    state: list[Any] = [
        (weight.data_ptr(), weight.dtype, weight.is_inference() or weight._version)
        for weight in model.parameters()
    ]
    configs: dict[int, Any] = {}
    for module in model.modules():
        own = vars(module)
        state.append((id(module), id(own.get("forward")), _settings(own)))
        configs |= {id(own[key]): own[key] for key in ("config", "cfg") if key in own}
    return state + [_settings(getattr(config, "__dict__", {})) for config in configs.values()]


def _settings(attributes: Mapping[str, Any]) -> str:
    own = (item for item in attributes.items() if item[0] not in _OF_EVERY_MODULE)
    return repr([item for item in own if _is_plain(item[1])])


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str)
