"""A model with the weights of some parts taken from another model."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.interp.inputs.parts import PartSet, as_text, is_pair, named_sets, resolve, split_ends
from mixlens.interp.lift import weights_digest
from mixlens.models.during import ENDS, PartKey, part_weights
from mixlens.models.forward.dispatch import backend_for
from mixlens.models.lens import LensModel as HookedTransformer
from mixlens.models.lens import is_transformer
from mixlens.models.loading.origin import origin_of, remember

# Fields of a config that don't change what given weights compute.
_INCIDENTAL = re.compile(
    r"model_name|(n_)?devices?|dtype|seed|init\w+|\w*checkpoint\w*|tokenizer\w+|default_prepend_bos"
    r"|n_params|trust_remote_code|use_(attn_result|attn_in|split_qkv_input|hook_mlp_in)"
)


def graft(model: HookedTransformer, donor: HookedTransformer, parts: PartSet) -> HookedTransformer:
    """A copy of `model` in which some parts have the weights of `donor`. Neither is changed.

    A part comes with the norm that only it reads. What a layer's heads share (their norm, `b_O`, a
    key or value of grouped queries) is taken only if all that share it are. Weights line up only
    between checkpoints of one run, or of runs that began with the same weights.

    Args:
        model: the `HookedTransformer` that receives the parts. The copy keeps its hooks.
        donor: a `HookedTransformer` of the same architecture.
        parts: such as "mlp1", "0.1 1.*", "embed" (with any learned positions) or "unembed" (with
            the final norm).

    Returns:
        A new `HookedTransformer`. The `provenance` of its results lists the graft under "source".

    Example:
        >>> donor = ml.circuits.retrieval_model(ml.MarkovMixture(n_chains=4, seed=1))
        >>> model = ml.circuits.retrieval_model(ml.MarkovMixture(n_chains=4))
        >>> grafted = ml.graft(model, donor, "mlp1")
        >>> torch.equal(grafted.W_out[1], donor.W_out[1]), torch.equal(grafted.W_V, model.W_V)
        (True, True)
    """
    require_graftable(model, donor)
    text, keys = _one_set(parts, model.cfg)
    grafted = with_weights(model, donor, keys)
    record = {"parts": text, "model": weights_digest(model), "donor": weights_digest(donor)}
    own, other = origin_of(model), origin_of(donor)
    notes = tuple(dict.fromkeys((*own.notes, *other.notes, *donor_notes(model, donor))))
    remember(grafted, replace(own, notes=notes, grafts=(*own.grafts, record)))
    return grafted


def donor_notes(model: HookedTransformer, donor: HookedTransformer) -> list[str]:
    """A graft takes only weights, and none of the interventions that they were trained under."""
    own = {each.label() for each in origin_of(model).active}
    return [
        f"the donor was trained with {each.label()}, but the grafted model runs without it, so "
        "the donor's parts may work differently there: apply the same intervention to the graft"
        for each in origin_of(donor).active
        if each.label() not in own
    ]


def require_graftable(model: Any, donor: Any) -> None:
    for each in (model, donor):
        if not is_transformer(each):
            raise MixlensError(
                f"a graft needs the weights of a HookedTransformer, not a {type(each).__name__}: "
                "load a checkpoint, graft, and then apply any intervention"
            )
    require_same_architecture(model, donor)


def require_same_architecture(model: Any, donor: Any) -> None:
    own, other = (
        {k: v for k, v in vars(backend_for(each).cfg).items() if not _INCIDENTAL.fullmatch(k)}
        | {name: list(value.shape) for name, value in each.named_parameters()}
        for each in (model, donor)
    )
    differing = [key for key in own | other if own.get(key) != other.get(key)]
    if differing:
        pairs = [f"{key} is {own.get(key)} against {other.get(key)}" for key in differing]
        raise MixlensError(
            f"the model and the donor differ in architecture ({brief(pairs, 3)}): give two "
            "checkpoints of one run"
        )


@torch.inference_mode(False)
@torch.no_grad()
def with_weights(
    model: HookedTransformer,
    donor: HookedTransformer,
    parts: Collection[PartKey],
    new: Callable[[str, Tensor, Tensor], Tensor] = lambda _name, _own, donated: donated,
) -> HookedTransformer:
    """A copy whose `parts` have the weights `new(name, the model's, the donor's)`."""
    result = copy.deepcopy(model, {id(tokenizer := getattr(model, "tokenizer", None)): tokenizer})
    vars(result).pop("planted", None)  # the known answer of a planted model no longer holds
    own, other = dict(result.named_parameters()), dict(donor.named_parameters())
    for name, index in part_weights(parts, own, model.cfg).items():
        own[name][index] = new(name, own[name][index], other[name][index].to(own[name]))
    return result


def graft_sets(parts: Any, cfg: Any) -> dict[str, frozenset[PartKey]]:
    """As `named_sets`, with "embed" and "unembed". None is those, each layer's heads and each MLP."""
    if parts is None:
        blocks = [(f"{n}.*", f"mlp{n}")[: 2 - cfg.attn_only] for n in range(cfg.n_layers)]
        parts = [ENDS[0], *(part for block in blocks for part in block), ENDS[1]]
    if isinstance(parts, Mapping):
        sets = {str(name): _one_set(spec, cfg)[1] for name, spec in parts.items()}
    else:
        listed = parts if isinstance(parts, list | tuple) and not is_pair(parts) else [parts]
        texts = [
            text
            for spec in listed
            for text in ([spec] if split_ends(spec)[0] else named_sets([spec], cfg))
        ]
        sets = dict(_one_set(text, cfg) for text in texts)
    if not sets:
        raise MixlensError('there are no parts to graft: name at least one, such as "mlp1"')
    return sets


def _one_set(spec: Any, cfg: Any) -> tuple[str, frozenset[PartKey]]:
    ends, rest = split_ends(spec)
    if ends and "all but" in str(rest):
        raise MixlensError(f'"all but" means every other head, so it can\'t go with {ends[0]}')
    text = as_text(rest)
    keys = frozenset[PartKey](ends) | {(part.layer, part.head) for part in resolve(text, cfg)}
    if not keys:
        raise MixlensError(f'{spec!r} names no part to graft: name at least one, such as "mlp1"')
    return " ".join([*ends, *text.split()]), keys
