"""What the stored `rotary_sin` and `rotary_cos` show of a model's rotary positions."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.lens import HookedTransformer
from mixlens.models.loading.contents import Tensors


def _tolerance(table: Float[Tensor, "pos dim"]) -> float:
    """Rounding, by the coarsest type that the table has been through, and that of the angles."""
    halves = torch.bfloat16, torch.float16
    exact = (dtype for dtype in halves if torch.equal(table.to(dtype).to(table), table))
    return torch.finfo(next(exact, torch.float32)).eps + 1e-5 + 1e-6 * len(table)


def read_rotary(tensors: Tensors) -> dict[str, Any]:
    """The pairing and the base, as far as the tables show them."""
    sin = tensors.get("blocks.0.attn.rotary_sin")
    if sin is None or sin.ndim != 2 or len(sin) < 2 or sin.shape[1] < 2 or sin.shape[1] % 2:
        return {}
    dim, tolerance = sin.shape[1], _tolerance(sin)
    if dim == 2:
        return {"rotary_adjacent_pairs": False, "rotary_base": 10_000}  # neither has any effect
    adjacent = bool(sin[1, 0] == sin[1, 1])
    pairs = (sin[:, ::2] if adjacent else sin[:, : dim // 2]).double()
    # Pair j turns by base^(-2j / dim) a position; the slowest pair gives the best estimate.
    estimate = float(pairs[1, -1].asin() ** (-dim / (dim - 2)))
    for digits in range(1, 8):
        base = float(f"{estimate:.{digits}g}")
        rates = torch.tensor(base, dtype=torch.float64) ** (-torch.arange(0, dim, 2) / dim)
        table = (torch.arange(len(sin))[:, None] * rates).sin()
        close = abs(base / estimate - 1) < 4 * tolerance if estimate > 0 else False
        if close and (table - pairs).abs().max() <= tolerance:
            whole = int(base) if base.is_integer() else base
            return {"rotary_adjacent_pairs": adjacent, "rotary_base": whole}
    return {"rotary_adjacent_pairs": adjacent}


def check_rotary(model: HookedTransformer, tensors: Tensors) -> None:
    """TransformerLens would prefer the stored tables to the config, until a prompt outgrows them."""
    for key, own in model.named_buffers():
        if ".rotary_" not in key or (stored := tensors.get(key)) is None:
            continue
        if stored.ndim == 2 and stored.shape[1] == own.shape[1]:
            rows = min(len(own), len(stored))
            if ((stored[:rows] - own[:rows]).abs() <= _tolerance(stored)).all():
                continue
        for name, value in read_rotary(tensors).items():
            if (given := getattr(model.cfg, name)) != value:
                raise MixlensError(
                    f"the config has {name} = {given}, but the stored rotary_sin and rotary_cos "
                    f"have {value}: correct the config"
                )
        raise MixlensError(
            f"the stored {key} doesn't follow from rotary_base = {model.cfg.rotary_base} and the "
            "config's other rotary fields: give the config that it was trained with"
        )
