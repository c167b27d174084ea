"""What analyses know of a model: its shape, and the sites where it can be read and edited."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mixlens.errors import MixlensError

SiteKind = Literal[
    "resid_pre",
    "q_input",
    "k_input",
    "v_input",
    "pattern",
    "z",
    "attn_out",
    "resid_mid",
    "mlp_in",
    "post",
    "mlp_out",
    "resid_post",
]

_WORDS = {
    "resid_pre": "the residual stream before",
    "q_input": "the queries' inputs in",
    "k_input": "the keys' inputs in",
    "v_input": "the values' inputs in",
    "pattern": "the attention patterns of",
    "z": "the heads of",
    "attn_out": "the attention's output in",
    "resid_mid": "the residual stream after the attention of",
    "mlp_in": "the MLP's input in",
    "post": "the MLP's neurons in",
    "mlp_out": "the MLP of",
    "resid_post": "the residual stream after",
}


class Site(NamedTuple):
    """`z` is `[batch, pos, head, d_head]`, and the inputs of q, k and v are `[batch, pos, head,
    d_model]`, by key-value head where those are shared. `pattern` is `[batch, head, query, key]`,
    and `post`, an MLP's neurons after their activation function, is `[batch, pos, d_mlp]`. The
    others are `[batch, pos, d_model]`."""

    kind: SiteKind
    layer: int

    @property
    def words(self) -> str:
        """For a message."""
        return f"{_WORDS[self.kind]} layer {self.layer}"

    @property
    def hook_name(self) -> str:
        module = {"pattern": "attn.", "z": "attn.", "post": "mlp."}.get(self.kind, "")
        return f"blocks.{self.layer}.{module}hook_{self.kind}"


class Pointwise(partial[Tensor]):
    """An edit that keeps nothing, and treats each position by itself. Unscored ones may be skipped."""


Edits = Mapping[Site, Callable[[Tensor], Tensor]]
"""Each function returns the activation to use at its site, without writing into its argument.

A knockout's are made by `replace_parts`, in interp/interventions/replacements.py.
"""

Trace = dict[Site, Tensor]
"""Activations of an intact pass, from which an edited pass on the same tokens can start."""


class StopPass(Exception):
    """Ends a pass of which enough was seen. Whoever runs that pass suppresses it."""


def stopping(kept: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """An edit that adds its activation to a list, and raises `StopPass`."""

    def stop(activation: Tensor) -> Tensor:
        kept.append(activation)
        raise StopPass

    return stop


UNLIMITED = 2**31


@dataclass(frozen=True)
class Shape:
    """The fields of a `LensConfig` that analyses read, for any other model.

    Attributes:
        n_heads: the most in any layer, as `d_head` is the widest.
        d_mlp: None unless all MLPs have equally many neurons that can be edited.
        d_vocab: None if the inputs are real numbers, or the embedding isn't an `nn.Embedding`.
        heads_by_layer: 0 for a layer without attention.
        mlp_by_layer: whether each layer has one.
        no_mlps: why no MLP can be edited, if none can.
        not_additive: why the stream isn't the sum of what heads and MLPs write, if it isn't.
    """

    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    d_mlp: int | None
    d_vocab: int | None
    d_vocab_out: int
    n_ctx: int
    attention_dir: str
    dtype: torch.dtype
    parallel_attn_mlp: bool
    n_key_value_heads: int | None
    heads_by_layer: tuple[int, ...]
    mlp_by_layer: tuple[bool, ...]
    no_mlps: str
    not_additive: str

    @property
    def attn_only(self) -> bool:
        return not any(self.mlp_by_layer)


def heads_in(cfg: Any, layer: int) -> int:
    return cfg.heads_by_layer[layer] if isinstance(cfg, Shape) else int(cfg.n_heads)


def has_mlp(cfg: Any, layer: int) -> bool:
    return cfg.mlp_by_layer[layer] if isinstance(cfg, Shape) else not cfg.attn_only


def ends_with_heads(cfg: Any, layer: int) -> bool:
    """Whether nothing but a layer's heads writes to the stream, not even an MLP that wasn't found."""
    return not has_mlp(cfg, layer) and not (isinstance(cfg, Shape) and cfg.not_additive)


class Unembedding(NamedTuple):
    """The logits are `norm(stream) @ W_U + b_U`. `norm` has TransformerLens's `w`, `b` and `eps`."""

    norm: Any
    W_U: Float[Tensor, "d_model vocab"]
    b_U: Float[Tensor, "vocab"]


class HeadInputs(NamedTuple):
    """A head's query is `norm(stream) @ W["Q"][head] + b["Q"][head]`, and so for "K" and "V".

    A key or a value that heads share is repeated for each. `norm` is as in `Unembedding`.
    """

    norm: Any
    W: Mapping[str, Float[Tensor, "head d_model d_head"]]
    b: Mapping[str, Float[Tensor, "head d_head"]]


PartKey = tuple[int, int | None] | str
"""(layer, head), (layer, None) for the layer's MLP, "embed" or "unembed"."""


class Backend(ABC):
    """One model, run with its activations read or replaced. The model is left as it was.

    Attributes:
        model: the object that the user gave.
        cfg: a `Shape`, or a `LensConfig`, which has the same fields.
        unmodified: whether no hook or patch of the user's runs in it.
        extrapolates: whether a pass that reads and edits nothing may be longer than `cfg.n_ctx`.
    """

    model: Any
    cfg: Any
    unmodified: bool
    extrapolates = False

    @abstractmethod
    def __call__(
        self,
        tokens: Shaped[Tensor, "batch pos *features"],
        select: Bool[Tensor, "batch pos"] | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Float[Tensor, "selected vocab"]:
        """Logits at the selected positions (by default all), in row order. Gradients flow.

        An unedited pass fills `trace`. An edited one may start from it, at the first layer touched.
        """

    @abstractmethod
    def may_cut(self, prompt: Shaped[Tensor, "pos *features"], lengths: Int[Tensor, "n"]) -> bool:
        """Whether prompts of these `lengths` may be cut and padded. `prompt` is the longest."""

    @abstractmethod
    def floats_per_token(self, length: int, *, edited: bool) -> int:
        """The memory of a pass without its logits. `edited` is for edits of more than whole parts."""

    @abstractmethod
    def W_O(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """Without gradient, like `b_O`."""

    @abstractmethod
    def b_O(self, layer: int) -> Float[Tensor, "d_model"]: ...

    @abstractmethod
    def unembedding(self) -> Unembedding: ...

    @abstractmethod
    def W_pos(self, place: int) -> Float[Tensor, "d_model"]:
        """What a position adds to the stream: zeros for rotary ones."""

    @abstractmethod
    def head_inputs(self, layer: int) -> HeadInputs: ...

    @abstractmethod
    def score_matrices(
        self, layer: int, query: int, keys: Sequence[int]
    ) -> Float[Tensor, "key d_head d_head"]:
        """M such that a head's score between two positions is `q @ M @ k`, with scale and rotation.

        It refuses a key that the query doesn't see, and heads that aren't linear in q, k and v.
        """

    @abstractmethod
    def parameters(self) -> dict[str, Tensor]:
        """The weights by name. Tied ones have each of their names."""

    @abstractmethod
    def with_parameters(self, changed: Mapping[str, Tensor]) -> Any:
        """A copy of the model, with its hooks, in which some of `parameters()` are replaced."""

    @abstractmethod
    def weights_of(self, parts: Collection[PartKey]) -> dict[str, Any]:
        """For each parameter that these parts have a share in, by its name, the index of that share.

        A part comes with the norm that only it reads. What several parts share comes only with all.
        """

    def lacks(self, site: Site) -> str | None:
        """Why this site can't be read or edited, if it can't."""
        return None

    def require(self, site: Site) -> None:
        if reason := self.lacks(site):
            raise MixlensError(f"this needs {site.words}, but {reason}")

    def require_length(self, length: int) -> None:
        if length > self.cfg.n_ctx:
            advice = "shorten it"
            if self.extrapolates:
                advice += ", or raise the limit with mixlens.wrap(model, n_ctx=)"
            raise MixlensError(
                f"a prompt has {length} tokens, but the model's context n_ctx is {self.cfg.n_ctx}: "
                f"{advice}"
            )

    def width(self, site: Site) -> tuple[int, ...]:
        """The shape of an activation after `[batch, pos]`."""
        cfg = self.cfg
        return {"z": (cfg.n_heads, cfg.d_head), "post": (cfg.d_mlp,)}.get(site.kind, (cfg.d_model,))

    @property
    def device(self) -> torch.device:
        return torch.device(next(self.model.parameters(), torch.empty(0)).device)
