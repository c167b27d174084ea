"""The `config.yaml` of the Markov paper's authors, which holds a run's model and its task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mixlens.errors import MixlensError, brief, first_line
from mixlens.models.loading.stored import USE_A_LOADER
from mixlens.models.loading.unused_keys import Doubt, doubtful_keys
from mixlens.tasks.markov.mixture import MarkovMixture
from mixlens.tasks.task import require_size

_SWITCHES = {
    **dict.fromkeys(("bias", "ln", "tie_emb", "pos_embed", "mlp", "causal", "tokenized"), True),
    "rope": False,
}
_SIZES = {"n_layer": "n_layers", "n_head": "n_heads", "n_embd": "d_model", "in_size": "d_vocab"}
_KNOWN_KEYS = {
    "model_params": {"gpt_config"},
    "data_params": {
        *("k", "ks", "l", "ps", "transition_params", "transition_paramss"),
        *("two_token_input", "online_permute", "curriculum"),
    },
}


def is_run_config(document: Mapping[str, Any]) -> bool:
    model = document.get("model_params")
    return isinstance(model, dict) and isinstance(model.get("gpt_config"), dict)


def _switch(table: Mapping[str, Any], key: str, default: bool, origin: str) -> bool:
    if not isinstance(value := table.get(key, default), bool):
        raise MixlensError(f"{origin}: {key} must be true or false, not {value!r}")
    return value


def architecture(
    document: Mapping[str, Any], origin: str
) -> tuple[dict[str, Any], tuple[Doubt, ...]]:
    """The fields of `HookedTransformerConfig`, and the keys that may change the model or the task."""
    gpt = document["model_params"]["gpt_config"]
    on = {key: _switch(gpt, key, default, origin) for key, default in _SWITCHES.items()}
    if not on["tokenized"]:
        raise MixlensError(f"{origin} has tokenized: false, and mixlens studies models of tokens")
    if on["rope"] and on["pos_embed"]:
        raise MixlensError(
            f"{origin} has both rope and pos_embed, and a HookedTransformer can have only one: "
            f"{USE_A_LOADER}"
        )
    positions = "rotary" if on["rope"] else "standard" if on["pos_embed"] else "none"
    fields = {name: gpt[key] for key, name in _SIZES.items() if key in gpt} | {
        "n_ctx": gpt.get("block_size", 1024),
        "attn_only": not on["mlp"],
        "act_fn": "gelu",
        "normalization_type": "LN" if on["ln"] else None,
        "attention_dir": "causal" if on["causal"] else "bidirectional",
        "positional_embedding_type": positions,
        "rotary_adjacent_pairs": on["rope"],
        "rotary_base": 10_000,
        "tie_word_embeddings": on["tie_emb"],
    }
    ratio, width = gpt.get("rmlp", 4), gpt.get("n_embd")
    if on["mlp"] and isinstance(ratio, int | float) and isinstance(width, int):
        fields["d_mlp"] = ratio * width
    known = {*_SWITCHES, *_SIZES, "block_size", "rmlp", "dropout", "flash", "verbose"}
    unknown = {f"model_params.gpt_config.{k}": v for k, v in gpt.items() if k not in known}
    for name, keys in _KNOWN_KEYS.items():
        if isinstance(table := document.get(name), dict):
            others = {key: value for key, value in table.items() if key not in keys}
            unknown |= doubtful_keys(others, f"{name}.")
    return fields, tuple(Doubt(name, value) for name, value in unknown.items() if value is not None)


def trained_task(document: Mapping[str, Any], origin: str) -> MarkovMixture | None:
    """The mixture of the run, with the authors' own matrices; None for a run on another task."""
    if document.get("task") not in ("markov_mixture", "markov"):
        return None
    try:
        return _mixture(document["data_params"], origin)
    except KeyError as error:
        raise MixlensError(f"{origin} lacks {error} in its data_params: restore it") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise MixlensError(f"{origin} has unusable data_params: {first_line(error)}") from error


def _mixture(data: Mapping[str, Any], origin: str) -> MarkovMixture:
    def refuse(reason: str) -> MixlensError:
        return MixlensError(
            f"{origin} has {reason}, so its task is no MarkovMixture that can be rebuilt: "
            "give a task of your own"
        )

    if "transition_params" in data:
        single = {"ks": [data["k"]], "ps": [1], "transition_paramss": [data["transition_params"]]}
        data = {**data, **single}
    chains, sizes = data["transition_paramss"], data["ks"]
    if _switch(data, "online_permute", False, origin):
        raise refuse("online_permute, which relabels the states of each sequence")
    if "curriculum" in data:
        raise refuse("a curriculum, which changes the mixture during training")
    if not len(chains) == len(sizes) == len(data["ps"]):
        raise refuse("ks, ps and transition_paramss of different lengths")
    if len(set(sizes)) != 1:
        raise refuse(f"chains with {brief(sorted(set(sizes)))} states")
    for chain in chains:
        if chain["type"] != "dense" or chain.get("random_state") is None:
            raise refuse(f"a chain that is not dense with a random_state ({chain})")
    k = sizes[0]
    require_size("n_chains × n_states² (eight times over)", 8 * len(chains) * k**2)
    matrices = [
        np.random.RandomState(chain["random_state"]).dirichlet(np.ones(k), size=k)
        for chain in chains
    ]
    weights = np.array(data["ps"], dtype=float)
    return MarkovMixture.from_matrices(
        np.stack(matrices),
        weights / weights.sum(),
        length=data["l"] - 1,  # of l tokens, the last is only a target
        transition_tokens=_switch(data, "two_token_input", False, origin),
    )
