"""Which keys of a config may have shaped the forward pass, although mixlens doesn't use them.

Any key may, unless it is known to concern only training, data or bookkeeping.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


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
