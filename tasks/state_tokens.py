"""How the states of a chain are written as tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mixlens.errors import MixlensError, brief, require_integer
from mixlens.tasks.sampling import checking, moved

_LARGE_VOCABULARY = 2**12
_OF_THE_FORM = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


@dataclass(frozen=True)
class StateTokens:
    """State i is the token `ids[i]`, after an optional start token `bos`.

    With `transitions`, the input at t is (xₜ + 1)·k + xₜ₋₁ (x₀ itself first), and the output is
    still one of the k states.
    """

    ids: tuple[int, ...]
    bos: int | None = None
    transitions: bool = False

    def __post_init__(self) -> None:
        for token in self.ids:
            require_integer("each of token_ids", token, 0)
        if len(set(self.ids)) < len(self.ids):
            raise MixlensError(f"token_ids repeats a token in {brief(self.ids)}: make them differ")
        if self.bos is not None:
            require_integer("bos", self.bos, 0)
        if self.bos in self.ids:
            raise MixlensError(f"bos is {self.bos}, a state's token: move it, or set token_ids")
        if self.transitions and (self.bos is not None or self.ids != tuple(range(len(self.ids)))):
            raise MixlensError("transition_tokens numbers its own tokens: drop token_ids and bos")

    @property
    def offset(self) -> int:
        """The number of tokens before the first state."""
        return int(self.bos is not None)

    @property
    def d_vocab_out(self) -> int:
        return max(*self.ids, self.bos or 0) + 1

    @property
    def d_vocab(self) -> int:
        k = len(self.ids)
        return k * (k + 1) if self.transitions else self.d_vocab_out

    @cached_property
    def _ids(self) -> Int[Tensor, "state"]:
        return torch.tensor(self.ids)

    @cached_property
    def _plain(self) -> bool:
        """Whether each state is its own output token."""
        return self.ids == tuple(range(len(self.ids)))

    def outputs(self, states: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """The output token of each state."""
        return moved(self._ids, states.device)[states]

    def encode(self, states: Int[Tensor, "batch state_pos"]) -> Int[Tensor, "batch pos"]:
        if self.transitions:
            pairs = (states[:, 1:] + 1) * len(self.ids) + states[:, :-1]
            return torch.cat([states[:, :1], pairs], dim=1)
        tokens = self.outputs(states)
        return tokens if self.bos is None else F.pad(tokens, (1, 0), value=self.bos)

    def decode(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch state_pos"]:
        k = len(self.ids)
        if self.bos is not None and checking() and (tokens[:, 0] != self.bos).any():
            raise MixlensError(f"each prompt of this task must begin with the token {self.bos}")
        tokens = tokens[:, self.offset :]
        if self.transitions:
            known = (tokens >= 0) & (tokens < self.d_vocab)
            states = torch.where(tokens < k, tokens, tokens // k - 1)
        elif self._plain and not tokens.is_floating_point():
            known, states = (tokens >= 0) & (tokens < k), tokens.to(torch.long, copy=True)
        else:
            ids, order = moved(self._ids, tokens.device).sort()
            place = torch.searchsorted(ids, tokens.long().contiguous()).clamp(max=k - 1)
            known, states = ids[place] == tokens, order[place]
        if checking() and not known.all():
            allowed = f"0 to {self.d_vocab - 1}" if self.transitions else brief(self.ids)
            raise MixlensError(f"token {int(tokens[~known][0])} is not this task's: use {allowed}")
        return states

    def spread(self, log_probs: Float[Tensor, "*shape state"]) -> Float[Tensor, "*shape vocab"]:
        """Log-probabilities of states, placed at their tokens; other tokens are impossible."""
        if self._plain and self.bos is None:
            return log_probs
        if self.numbers_kept < self.d_vocab_out and not torch.compiler.is_compiling():
            return _Spread.of(log_probs, self)
        return self._written_out(log_probs)

    def _written_out(
        self, log_probs: Float[Tensor, "*shape state"]
    ) -> Float[Tensor, "*shape vocab"]:
        spread = log_probs.new_full((*log_probs.shape[:-1], self.d_vocab_out), -torch.inf)
        return spread.index_copy_(-1, moved(self._ids, spread.device), log_probs)

    @property
    def numbers_kept(self) -> int:
        """How many numbers `spread` keeps in memory for each position."""
        return len(self.ids) if self.d_vocab_out > _LARGE_VOCABULARY else self.d_vocab_out


class _Spread(Tensor):
    """A tensor over a language model's vocabulary, of which only the states' columns are stored.

    Analyses take its rows, move it, and read those columns. Any other use writes it out, once.
    """

    _columns: Tensor
    _tokens: StateTokens
    _whole: Tensor | None

    @classmethod
    def of(cls, columns: Float[Tensor, "*shape state"], tokens: StateTokens) -> Tensor:
        shape = *columns.shape[:-1], tokens.d_vocab_out
        spread = Tensor._make_wrapper_subclass(
            cls, shape, dtype=columns.dtype, device=columns.device
        )
        spread._columns, spread._tokens, spread._whole = columns, tokens, None
        return spread

    def _written_out(self) -> Tensor:
        if self._whole is None:
            self._whole = self._tokens._written_out(self._columns)
        return self._whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(own, cls) and own._whole is None:
            if func in _OF_THE_FORM:
                return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            index = args[1] if func is Tensor.__getitem__ else None
            rows = isinstance(index, slice | Tensor) and getattr(index, "ndim", 1) < own.ndim
            if func in (Tensor.to, Tensor.cpu) or (rows and own.ndim > 1):
                return cls.of(func(own._columns, *args[1:], **kwargs), own._tokens)
            if isinstance(index, tuple) and len(index) == 2 and index[0] is ...:
                listed = index[1].tolist() if isinstance(index[1], Tensor) else index[1]
                ids = own._tokens.ids
                if isinstance(listed, list) and all(type(t) is int and t in ids for t in listed):
                    return own._columns[..., [*map(ids.index, listed)]]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Constructors such as `torch.tensor` come here without passing `__torch_function__`."""
        args, kwargs = tree_map_only(cls, cls._written_out, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.save` uses protocol 2, and `torch.load` admits only plain tensors.
        if self._whole is None and protocol > 2:
            return _Spread.of, (self._columns, self._tokens)
        return self._written_out().__reduce_ex__(protocol)


@dataclass(frozen=True, eq=False, repr=False)
class OnTokens:
    """A mechanism over states, as a predictor over tokens. `first` is its prediction of x₀."""

    mechanism: Callable[[Int[Tensor, "batch pos"]], Float[Tensor, "batch pos state"]]
    state_tokens: StateTokens
    first: Float[Tensor, "state"]
    causal: ClassVar[bool] = True

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        states = self.state_tokens.decode(tokens)
        first = moved(self.first, tokens.device)
        parts = [first.expand(len(tokens), self.state_tokens.offset, -1)]
        if states.shape[1]:
            parts.append(self.mechanism(states))
        return self.state_tokens.spread(torch.cat(parts, dim=1))

    def __repr__(self) -> str:
        return repr(self.mechanism)
