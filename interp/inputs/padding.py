"""Which tokens of the given prompts are padding."""

import warnings

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning, require_integer
from mixlens.interp.inputs.text import Language

Mask = Bool[Tensor, "batch pos"]


def unpadded(
    tokens: Int[Tensor, "batch pos"],
    given: Mask,
    pad_token: int | None,
    bos: bool | None,
    language: Language,
) -> Mask:
    """Which of the `given` tokens are no padding. By default that is the tokenizer's own."""
    if pad_token is None and (pad_token := _own_pad_token(tokens, given, language)) is None:
        return given
    require_integer("pad_token", pad_token, -(2**62))
    before, inside, after = _places_of(pad_token, tokens, given)
    real = given & ~before & ~after
    # Between other tokens, a start or an end token divides documents or turns.
    if inside.any() and pad_token not in (language.start, language.end):
        real &= ~inside
        warnings.warn(
            f"{int(inside.any(dim=1).sum())} of {len(tokens)} prompts have the pad token {pad_token} "
            "between other tokens, and it was removed there too: if it has a meaning there, give "
            "unpadded prompts",
            MixlensWarning,
            stacklevel=3,
        )
    leading = before.sum(dim=1, keepdim=True) * real.any(dim=1, keepdim=True)
    if bos is None and pad_token >= 0 and leading.min() > 0:
        bos = _is_start(pad_token, int(leading.min()), language)
    elif language.start not in (None, pad_token):
        bos = False
    return real | (torch.arange(tokens.shape[1]) == leading - 1) if bos else real


def _places_of(token: int, tokens: Tensor, given: Mask) -> tuple[Mask, Mask, Mask]:
    """Where a token stands before a prompt's other tokens, between them, and after them."""
    same, other = given & (tokens == token), given & (tokens != token)
    before, after = other.cumsum(dim=1) == 0, other.flip(1).cumsum(dim=1).flip(1) == 0
    return same & before, same & ~before & ~after, same & after


def _is_start(pad_token: int, fewest: int, language: Language) -> bool:
    """Whether a pad token, of which every prompt begins with at least `fewest`, is a start token.

    Padding to the longest prompt leaves that one without any, and padding to a fixed length doesn't.
    """
    if pad_token == language.start and fewest == 1:
        return True
    if pad_token == language.start or (language.start is None and fewest == 1):
        raise MixlensError(
            f"every prompt begins with the pad token {pad_token}, which may be the start token too: "
            "set bos to true to keep one, or to false to remove them all"
        )
    return False


def _own_pad_token(tokens: Tensor, given: Mask, language: Language) -> int | None:
    """The model's pad token, if the prompts are padded with it. A doubt is refused."""
    if (pad := language.pad) is None:
        return None
    before, inside, after = _places_of(pad, tokens, given)
    counts = torch.stack([before.sum(dim=1), after.sum(dim=1)])
    if counts.any() and not inside.any() and language.pad_only_pads:
        return pad
    repeated, uneven = counts.max() > 1, (counts.amin(dim=1) < counts.amax(dim=1)).any()
    if language.tokenizer is None:  # a config often names a pad token that is an ordinary one
        padded = repeated and not inside.any()
    else:
        padded = repeated or (uneven and not inside.any())
    if padded and given.all():
        raise MixlensError(
            f"{int(counts.any(dim=0).sum())} of {len(tokens)} prompts begin or end with the model's "
            f"pad token {pad}, which may have a meaning too: give pad_token={pad} to remove it, or "
            "pad_token=-1 to read every token"
        )
    return None
