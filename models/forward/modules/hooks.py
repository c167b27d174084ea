"""Changing what a module takes, returns or does, until an `ExitStack` closes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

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


def _of_user(hook: Any) -> bool:
    """Transformers leaves hooks of its own on a model once it has returned hidden states."""
    return not str(getattr(hook, "__module__", "")).startswith("transformers.")


def has_hooks(model: nn.Module) -> bool:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    tables = (getattr(module, name) for module in model.modules() for name in _HOOKS)
    return any(_of_user(hook) for table in tables for hook in table.values())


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
