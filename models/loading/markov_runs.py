"""The keys of a config that may shape the forward pass, and the Markov paper's authors' configs.

Any key may, unless it is known to concern only training, data or bookkeeping.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mixlens.errors import MixlensError, brief, first_line
from mixlens.models.loading.stored import USE_A_LOADER
from mixlens.tasks.markov import MarkovMixture
from mixlens.tasks.task import require_size


class Doubt(NamedTuple):
    """A key that stops a model from loading. If it may stand for a `field`, giving that settles it."""

    name: str
    value: Any
    reason: str = ""
    field: str | None = None
    likely: Any = None


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# One of these makes a training key, whatever else is in the name: attn_dropout, grad_norm.
_ALWAYS_TRAINING = _words("""
    lr lrs dropout pdrop grad gradient init initializer wandb seed seeds optimizer optimiser optim
    adam adamw muon sgd warmup scheduler
""")
# One of these does so unless the name also has a word of `_MODEL`: log_every, but not log_attn.
_TRAINING = _words("""
    learning decay wd momentum beta1 beta2 betas nesterov amsgrad opt schedule batch batches bs
    epoch epochs step steps iter iters iteration iterations accum accumulation patience stopping
    train training test val valid validation eval frac split shuffle workers samples examples
    data dataset dataloader task loss smoothing save log logs logging print checkpoint checkpoints
    ckpt resume name id runid project entity group tags notes comment description version date
    debug verbose device devices gpu gpus cuda ddp backend compile amp precision rank world
    tokenizer exp experiment run ema memo summary trainer dir path folder
""")
_MODEL = _words("""
    attn attention head heads rope rotary alibi pos position positional embed embedding emb norm ln
    act activation mlp ffn resid residual logit logits softmax softcap window mask causal layer
    layers block blocks qk qkv gate scale coeff temperature
""")
# Whole names. Some describe the data or the code, and others what the tensors show anyway.
_HARMLESS = _words("""
    p k c prime modulus func funcs fn seq_len max_tokens tokens_per_step length clip
    bias n_inner d_ff d_hidden mlp_ratio flash use_flash use_cache architectures model_type
    torch_dtype dtype n_devices n_params trust_remote_code load_in_4bit quantization_method
    reorder_and_upcast_attn task_specific_params id2label label2id _num_labels _wandb
    hidden_size intermediate_size max_position_embeddings max_seq_len max_length context_length
    sequence_length n_classes num_classes n_states num_states add_cross_attention return_dict
    output_attentions output_hidden_states output_past is_encoder_decoder
    use_split_qkv_normalized_input use_bfloat16 use_bfloat16_matmul use_checkpoint_schedule
""")


def is_training_key(key: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    words = set(re.split(r"[^a-z0-9]+", name))
    always = words & _ALWAYS_TRAINING
    return name in _HARMLESS or bool(always or (words & _TRAINING and not words & _MODEL))


def all_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted name and the value of each key, in the inner tables too."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from all_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def doubtful_keys(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted name and the value of each key that is set and is no training key.

    In a table such as `[training]` or `[data]`, only the keys with a word for a part of the model.
    """
    for key, value in table.items():
        if isinstance(value, Mapping):
            for name, inner in doubtful_keys(value, f"{prefix}{key}."):
                words = set(re.split(r"[^a-z0-9]+", name.removeprefix(prefix + key).lower()))
                if not is_training_key(key) or (words & _MODEL and key not in _HARMLESS):
                    yield name, inner
        elif value is not None and not is_training_key(key):
            yield prefix + key, value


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
            f"{origin} has both rope and pos_embed, and a TransformerLens model can have only one: "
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
