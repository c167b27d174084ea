"""A model with the weights of some parts taken from another model."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.interp.calling import EditedModel
from mixlens.interp.inputs.parts import PartSet, as_text, is_pair, named_sets, resolve, split_ends
from mixlens.interp.lift import weights_digest
from mixlens.models.during import ENDS
from mixlens.models.forward.backend import PartKey, has_mlp
from mixlens.models.forward.dispatch import backend_for
from mixlens.models.forward.modules.layout import text_config
from mixlens.models.forward.modules.wrapping import unwrapped
from mixlens.models.loading.origin import origin_of, remember

# Fields of a config that don't change what given weights compute.
_INCIDENTAL = re.compile(
    r"model_name|(n_)?devices?|dtype|seed|init\w+|\w*checkpoint\w*|tokenizer\w+|default_prepend_bos"
    r"|n_params|trust_remote_code|use_(attn_result|attn_in|split_qkv_input|hook_mlp_in)"
)
# Those of a Hugging Face config that do, without showing in the shapes of the weights.
_ARCHITECTURAL = re.compile(
    r"model_type|layer_types|sliding_window|hidden_act.*|activation_function|.*(rope|rotary|_eps).*"
)


def graft(model: Any, donor: Any, parts: PartSet) -> Any:
    """A copy of `model` in which some parts have the weights of `donor`. Neither is changed.

    A part comes with the norms that only it uses. What parts share (a layer's norm before its heads,
    `b_O`, a key or value of grouped queries) is taken only if all that share it are. A tied
    embedding is untied. Weights line up only between checkpoints of one run, or of runs that began
    with the same weights.

    Args:
        model: the transformer that receives the parts. The copy keeps its hooks.
        donor: a transformer of the same architecture.
        parts: such as "mlp1", "0.1 1.*", "embed" (with any learned positions) or "unembed" (with
            the final norm).

    Returns:
        A model of the same kind. The `provenance` of its results lists the graft under "source".

    Example:
        >>> donor = ml.circuits.retrieval_model(ml.MarkovMixture(n_chains=4, seed=1))
        >>> model = ml.circuits.retrieval_model(ml.MarkovMixture(n_chains=4))
        >>> grafted = ml.graft(model, donor, "mlp1")
        >>> result = ml.loss(grafted, ml.MarkovMixture(n_chains=4), n_sequences=20)
        >>> ml.provenance(result)["source"]["grafts"][0]["parts"]
        'mlp1'
    """
    require_graftable(model, donor)
    text, keys = _one_set(parts, backend_for(model).cfg)
    grafted = with_weights(model, donor, keys)
    record = {"parts": text, "model": weights_digest(model), "donor": weights_digest(donor)}
    own, other = origin_of(model), origin_of(donor)
    notes = tuple(dict.fromkeys((*own.notes, *other.notes, *donor_notes(model, donor))))
    remember(grafted, replace(own, notes=notes, grafts=(*own.grafts, record)))
    return grafted


def donor_notes(model: Any, donor: Any) -> list[str]:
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
        if isinstance(each, EditedModel) or not isinstance(each, torch.nn.Module):
            raise MixlensError(
                f"a graft needs the weights of a transformer, not a {type(each).__name__}: "
                "load a checkpoint, graft, and then apply any intervention"
            )
    require_same_architecture(model, donor)


def _architecture(model: Any) -> dict[str, Any]:
    backend = backend_for(model)
    settings = {k: v for k, v in vars(backend.cfg).items() if not _INCIDENTAL.fullmatch(k)}
    if (config := text_config(unwrapped(model))) is not None:
        settings |= {k: v for k, v in config.to_dict().items() if _ARCHITECTURAL.fullmatch(k)}
    return settings | {name: list(value.shape) for name, value in backend.parameters().items()}


def require_same_architecture(model: Any, donor: Any) -> None:
    own, other = _architecture(model), _architecture(donor)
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
    model: Any,
    donor: Any,
    parts: Collection[PartKey],
    new: Callable[[str, Tensor, Tensor], Tensor] = lambda _name, _own, donated: donated,
) -> Any:
    """A copy whose `parts` have the weights `new(name, the model's, the donor's)`."""
    backend, changed = backend_for(model), {}
    own, other = backend.parameters(), backend_for(donor).parameters()
    for name, index in backend.weights_of(parts).items():
        weight = changed[name] = own[name].clone()
        donated = other[name][index].to(weight.device).to(weight.dtype)
        weight[index] = new(name, weight[index], donated)
    return backend.with_parameters(changed)


def graft_sets(parts: Any, cfg: Any) -> dict[str, frozenset[PartKey]]:
    """As `named_sets`, with "embed" and "unembed". None is those, each layer's heads and each MLP."""
    if parts is None:
        parts = [ENDS[0]]
        for layer in range(cfg.n_layers):
            parts += [f"{layer}.*", f"mlp{layer}"] if has_mlp(cfg, layer) else [f"{layer}.*"]
        parts.append(ENDS[1])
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
