"""Any torch module as a model whose heads can be analysed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mixlens.errors import MixlensError, first_line, require_integer
from mixlens.models.forward.modules.hooks import state_of
from mixlens.models.forward.modules.layout import Layout, Naming, survey
from mixlens.models.forward.modules.probing import logits_of
from mixlens.models.lens import is_hooked_transformer
from mixlens.models.precision import dtype_of

_READ_BY_TRIAL = {"PreTrainedModel", "PeftModel", "PeftMixedModel", "TransformerBridge"}
_layouts: WeakKeyDictionary[nn.Module, tuple[Any, Layout | str]] = WeakKeyDictionary()
_tokenizers: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


class Wrapped(nn.Module):
    """What `wrap` returns: a predictor that calls `model`, and shares its weights."""

    def __init__(self, model: nn.Module, naming: Naming, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.naming, self.tokenizer = model, naming, tokenizer
        self.training = model.training

    def forward(self, tokens: Tensor) -> Tensor:
        return logits_of(self.model, tokens, {})

    def __repr__(self) -> str:
        given = {k: v for k, v in vars(self.naming).items() if v is not None and k != "example"}
        options = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"wrap({type(self.model).__name__}{options})"


def wrap(
    module: nn.Module,
    *,
    heads: str | Sequence[str] | None = None,
    n_heads: int | None = None,
    mlps: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    n_ctx: int | None = None,
    example: Any = None,
) -> Wrapped:
    """Let analyses read and edit the heads and MLPs of any torch module, in its own forward pass.

    A Hugging Face causal language model needs this only to be given a tokenizer. A few short trial
    passes check that the named modules are called once and in order, work on `[batch, pos, width]`
    or `[pos, batch, width]` and reach the output, and show whether the model is causal. The module is
    left as it is.

    Args:
        module: maps tokens `[batch, pos]`, or real numbers `[batch, pos, features]`, to logits
            `[batch, pos, vocab]`, or to a tuple that begins with them.
        heads: the output projection of each layer's attention, whose input is the heads' outputs
            side by side: a name with `*` for the layer, or a list of names. By default the heads and
            the MLPs are found by trial.
        n_heads: how many heads a layer has. It can be left out if they use a plain softmax.
        mlps: the module in each layer whose output the MLP adds to the residual stream.
        tokenizer: a Hugging Face tokenizer, for text prompts.
        n_ctx: the length of the longest prompt that the model takes, if it has a limit.
        example: a batch of inputs for the trial passes, if the model takes no short ones.

    Returns:
        A torch module that every analysis takes. Its attribute `model` is `module`.

    Example:
        >>> nn = torch.nn
        >>> block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        >>> module = nn.Sequential(nn.Embedding(5, 8), block, nn.Linear(8, 5))
        >>> model = ml.wrap(module, heads="1.self_attn.out_proj", n_heads=2, mlps="1.linear2")
        >>> ml.knockout(model, torch.randint(5, (24, 6)), metric="kl")["effect"].shape
        (1, 2)
    """
    if not isinstance(module, nn.Module):
        raise MixlensError(f"wrap takes a torch module, not a {type(module).__name__}")
    if is_hooked_transformer(module := before_compiling(module)):
        raise MixlensError("a HookedTransformer needs no wrap: give it to the analysis itself")
    for name, number in (("n_heads", n_heads), ("n_ctx", n_ctx)):
        if number is not None:
            require_integer(name, number, 1)
    for name, names in (("heads", heads), ("mlps", mlps)):
        listed = names if isinstance(names, list | tuple) and names else [names]
        if names is not None and not all(isinstance(each, str) for each in listed):
            raise MixlensError(
                f'{name} must name modules, as "blocks.*.mlp" does, not {names!r:.60}'
            )
    if n_heads is not None and heads is None:
        raise MixlensError("n_heads is given without heads: name the output projections too")
    if tokenizer is not None and not hasattr(tokenizer, "convert_tokens_to_ids"):
        raise MixlensError(f"tokenizer must be Hugging Face's, not a {type(tokenizer).__name__}")
    if isinstance(module, Wrapped):
        module, tokenizer = module.model, module.tokenizer if tokenizer is None else tokenizer
    wrapped = Wrapped(module, Naming(heads, n_heads, mlps, n_ctx, _example(example)), tokenizer)
    layout_of(wrapped)
    return wrapped


def _example(example: Any) -> Tensor | None:
    if example is None:
        return None
    with suppress(TypeError, ValueError, RuntimeError):
        tokens = torch.as_tensor(getattr(example, "tokens", example))
        if tokens.numel() and tokens.ndim == 2 + tokens.is_floating_point():
            return tokens.detach()[:3].clone()
    raise MixlensError(
        "example must be tokens [batch, pos], or real numbers [batch, pos, features]"
    )


def needs_no_wrap(model: object) -> bool:
    classes = {cls.__name__ for cls in type(model).__mro__}
    return isinstance(model, nn.Module) and bool(classes & _READ_BY_TRIAL)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, Wrapped) else model


def before_compiling(model: Any) -> Any:
    """The module that `torch.compile` was given, or else the predictor itself."""
    return model._modules.get("_orig_mod", model) if isinstance(model, nn.Module) else model


def require_one_sequence(model: object) -> None:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True:
        raise MixlensError(
            f"a {type(model).__name__} is an encoder-decoder model, which reads two sequences, and "
            "analyses give one: write a module that fixes the encoder's input and maps the "
            "decoder's tokens to logits"
        )


def layout_of(model: nn.Module) -> Layout:
    """Kept until the model's modules, weights or settings change."""
    require_one_sequence(module := unwrapped(model))
    state = state_of(module), dtype_of(module)
    if model not in _layouts or _layouts[model][0] != state:
        try:
            _layouts[model] = state, survey(module, getattr(model, "naming", Naming()))
        except MixlensError as error:
            _layouts[model] = state, str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's own code may raise anything
            name = type(module).__name__
            raise MixlensError(f"this {name} failed under hooks: {first_line(error)}") from error
    if isinstance(layout := _layouts[model][1], str):
        raise MixlensError(layout)
    return layout


def tokenizer_of(model: Any) -> Any:
    """The one that it was given, or else that of a Hugging Face model's folder, if it is on disk."""
    if (given := getattr(model, "tokenizer", None)) is not None or not isinstance(model, nn.Module):
        return given
    module = unwrapped(model)
    if hasattr(own := getattr(module, "tokenizer", None), "convert_tokens_to_ids"):
        return own
    if needs_no_wrap(module) and module not in _tokenizers:
        config = getattr(module, "config", None)  # a native bridge has none
        _tokenizers[module] = _stored_tokenizer(getattr(config, "_name_or_path", ""))
    return _tokenizers.get(module)


def _stored_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    if not name:
        return None
    # Without its files, transformers would make up an empty tokenizer.
    for file in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"):
        with suppress(OSError, ValueError):
            if cached_file(name, file, local_files_only=True):
                options = {"local_files_only": True, "trust_remote_code": False}
                return AutoTokenizer.from_pretrained(name, **options)
    return None
