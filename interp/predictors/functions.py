"""Calling a predictor that has no back end: a function, or a module whose heads aren't known."""

from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.forward.hooked import uncompiled
from mixlens.models.forward.modules.probing import close, running
from mixlens.models.precision import Widening, dtype_of, full_precision
from mixlens.tasks.task import Predictor

_TRIAL_ROWS = 2


def is_ours(predictor: object) -> bool:
    """Whether it is a mechanism of a built-in task, which is known to be causal and not random."""
    owner = getattr(predictor, "__self__", predictor)
    return type(owner).__module__.startswith("mixlens.tasks.")


class Function:
    """Before its first call, a user's predictor is tried twice on the same few prompts.

    That shows whether it is random, and whether it runs a model of half precision.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._tried, self._widens = predictor, is_ours(predictor), False

    def __call__(self, tokens: Shaped[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos vocab"]:
        if not self._tried:
            self._try(tokens[:_TRIAL_ROWS])
        return _checked(self._output(tokens, Widening() if self._widens else None), tokens)

    def _output(self, tokens: Tensor, widening: Widening | None) -> Any:
        with full_precision(), ExitStack() as stack:
            if isinstance(module := self._predictor, torch.nn.Module):
                tokens = tokens.to(dtype_of(module)) if tokens.is_floating_point() else tokens
                stack.enter_context(running(module))
            elif widening is not None:
                stack.enter_context(uncompiled())
                stack.enter_context(widening)
            output = self._predictor(tokens.clone())
        logits = getattr(output, "logits", output)
        return torch.as_tensor(logits) if hasattr(logits, "__array__") else logits

    def _try(self, tokens: Tensor) -> None:
        widening = Widening()
        first, second = (self._output(tokens, widening) for _ in range(2))
        if isinstance(first, Tensor) and not close(first, second, torch.float32):
            raise MixlensError(
                "this predictor gave different outputs in two calls on the same prompts: if it calls "
                "a model with dropout, call model.eval() first or give the model itself, and seed "
                "any other randomness anew in each call"
            )
        self._tried, self._widens = True, widening.saw_half_weights


def _checked(logits: Any, tokens: Tensor) -> Tensor:
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != tokens.shape[:2]:
        returned = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        wanted = "logits [batch, pos, vocab]" if tokens.ndim == 2 else "outputs [batch, pos, out]"
        raise MixlensError(
            f"a predictor must map tokens {list(tokens.shape)} to {wanted}, "
            f"but this one returned {returned}"
        )
    return logits
