"""A clamp of attention patterns, as a value."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError, first_line
from mixlens.interp.calling import Caller, Chunk, LayeredModel
from mixlens.interp.inputs.parts import PartSet, as_text, resolve
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.replacements import acting_positions
from mixlens.interp.interventions.values import apply_to, frozen_positions
from mixlens.models.during import Steps, as_steps, require_no_steps
from mixlens.models.forward.backend import Edits
from mixlens.models.forward.patterns import Clamped, PatternName, named_pattern, pattern_edits
from mixlens.signatures import Checked

PatternFunction = Callable[[Int[Tensor, "batch pos"]], Float[Tensor, "#batch query key"]]
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Clamp(Checked):
    """Replace the attention patterns of some heads. Their values and `W_O` stay as they are.

    Attributes:
        parts: heads, such as "1.2", "1.*" for a whole layer, or "all but 0.1".
        pattern: "uniform" spreads attention evenly over the query and all positions before it.
            "previous_token" puts it one position back. "induction" spreads it evenly over the
            positions that follow earlier occurrences of the query's token. A query that has no such
            position attends as in "uniform". Or give a function from tokens `[batch, pos]` to
            weights `[batch, query, key]` or `[query, key]`, whose rows sum to 1. For a causal
            model, a row may depend only on the tokens up to its query.
        at: the queries whose attention is replaced, such as "9:13" or -1. By default all.
        steps: (start, stop), for `train(during=...)`: it acts in the updates from step `start` to
            step `stop`. A `stop` of None is never reached. By default it acts in all.

    Example:
        >>> model, tokens = ml.circuits.induction_model(), torch.tensor([[0, 1, 2, 0]])
        >>> clamped = ml.Clamp("1.0", pattern="uniform").apply(model)
        >>> ml.attention_maps(clamped, tokens)["attention"].sel(layer=1, head=0, query=3).values
        array([0.25, 0.25, 0.25, 0.25], dtype=float32)
    """

    parts: PartSet
    _: KW_ONLY
    pattern: PatternName | PatternFunction = "uniform"
    at: Positions = None
    steps: Steps = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parts", as_text(self.parts))
        object.__setattr__(self, "at", frozen_positions(self.at))
        object.__setattr__(self, "steps", as_steps(self.steps))
        if "mlp" in str(self.parts):
            raise MixlensError(
                f"an MLP has no attention to clamp: name only heads in {self.parts!r}"
            )

    def as_table(self) -> dict[str, Any]:
        """As a study file and a run's record hold it."""
        return {"clamp": self.parts, "pattern": self.pattern, "at": self.at, "steps": self.steps}

    def apply(self, model: Any) -> Any:
        """A new predictor with these heads clamped.

        Args:
            model: a model with heads, perhaps with interventions applied. It is left as it is.
                A `Series` or a `Sweep` gives another, which clamps each checkpoint as it loads it.
        """
        require_no_steps(self.steps)
        named = isinstance(self.pattern, str)
        return apply_to(model, lambda one, _: ClampedModel(one, self), repr(self), cacheable=named)


class ClampedModel(LayeredModel):
    """A predictor: a model, itself perhaps edited, under a clamp."""

    def __init__(self, base: Any, clamp: Clamp) -> None:
        caller = Caller(base)
        self._cfg, self._device, self._clamp = caller.backend.cfg, caller.device, clamp
        super().__init__(base, repr(clamp))
        self._heads: dict[int, list[Any]] = {}
        for part in sorted(resolve(clamp.parts, self._cfg)):
            self._heads.setdefault(part.layer, []).append(part.head)

    def own_edits(self, chunk: Chunk) -> Edits:
        pattern, dtype = self._clamp.pattern, torch.promote_types(self._cfg.dtype, torch.float32)
        if isinstance(pattern, str):
            weights = named_pattern(pattern, chunk.tokens.to(self._device), dtype)
        else:
            causal = self._cfg.attention_dir == "causal"
            weights = _checked(pattern, chunk, causal=causal).to(self._device, dtype)
        where = acting_positions(self._clamp.at, chunk)
        where = None if where is None else where.to(self._device)
        return pattern_edits(
            (layer, Clamped(heads, weights, where)) for layer, heads in self._heads.items()
        )


def _checked(
    function: PatternFunction, chunk: Chunk, *, causal: bool
) -> Float[Tensor, "batch query key"]:
    """A user's pattern. Only a causal model's chunk has padding, and there it lies in the future."""
    weights = _called(function, chunk.tokens, chunk.mask)
    sums = weights.sum(dim=-1)[chunk.mask]
    for total in sums[~((sums - 1).abs() <= _TOLERANCE)][:1]:
        raise MixlensError(
            f"a row of the clamp's pattern sums to {float(total):.4g}: give every query weights "
            "that sum to 1"
        )
    if (weights < 0).any():
        raise MixlensError("the clamp's pattern has a negative weight: give weights from 0 to 1")
    if not causal:
        return weights
    for _, query, key in weights.triu(1).nonzero()[:1].tolist():
        raise MixlensError(
            f"in the clamp's pattern, query {query} attends to the later position {key}, but the "
            "model is causal: put no weight above the diagonal"
        )
    # Prompts are cut short and padded as suits a batch, which must not change their patterns.
    half = (chunk.tokens.shape[1] + 1) // 2
    start = _called(function, chunk.tokens[:, :half], chunk.mask[:, :half])
    if not torch.allclose(start, weights[:, :half, :half], rtol=0, atol=_TOLERANCE):
        raise MixlensError(
            "the clamp's pattern changes when later tokens are left out, but the model is causal: "
            "compute each row from the tokens up to its query, and choose positions with at="
        )
    return weights


def _called(
    function: PatternFunction, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "batch query key"]:
    """The function's weights, with zeros in the rows of padding."""
    batch, length = mask.shape
    shape = [batch, length, length]
    rule = f"the clamp's pattern must map tokens {shape[:2]} to weights {shape}"
    try:
        weights = torch.as_tensor(function(tokens.clone())).detach().cpu()
    except Exception as error:
        raise MixlensError(f"{rule}, but it failed: {first_line(error)}") from error
    if list(weights.shape) not in (shape, shape[1:], [1, *shape[1:]]):
        raise MixlensError(f"{rule}, but it returned the shape {list(weights.shape)}")
    return weights.to(torch.promote_types(weights.dtype, torch.float32)).where(mask[..., None], 0)
