"""Tiny random Hugging Face models of any family, and their knockouts by plain torch hooks."""

import copy

import torch
import torch.nn.functional as F
import transformers

VOCAB, N_HEADS, WINDOW = 50, 4, 8
_SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCAB,
    "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim embedding_size lru_width": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": 3,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads": N_HEADS,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size ffn_dim d_ff dff n_inner ffn_hidden_size decoder_ffn_dim": 48,
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "kv_lora_rank q_lora_rank": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 4,
    "v_head_dim": 6,
    "sliding_window window_size attention_window_size attention_chunk_size": WINDOW,
    "max_position_embeddings n_positions max_seq_len": 64,
    "pad_token_id": 0,
    "bos_token_id eos_token_id decoder_start_token_id": 1,
    "initializer_range init_std": 0.2,
    "is_decoder": True,
}


def tiny_config(family, **fields):
    cls = transformers.CONFIG_MAPPING[family]
    known = cls().to_dict()
    sizes = {key: size for keys, size in _SIZES.items() for key in keys.split() if key in known}
    if "kv_lora_rank" in sizes:
        sizes = {key: size for key, size in sizes.items() if key != "head_dim"}
        sizes["num_key_value_heads"] = N_HEADS
    return cls(**sizes | copy.deepcopy(fields))


def tiny_model(family, **fields):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **fields))
        return randomised(model)


@torch.no_grad()
def randomised(model):
    """Biases and gains that start as constants would hide a fault."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
        elif not weight.any():
            weight.normal_(std=0.2)
    return model.eval()


def prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCAB, (n,), generator=generator).tolist() for n in lengths]


@torch.no_grad()
def plain_loss(model, rows):
    """The mean next-token loss, of one prompt at a time."""
    total = 0.0
    for row in map(torch.tensor, rows):
        output = model(row[None])
        logits = getattr(output, "logits", output)[0, :-1]
        total += F.cross_entropy(logits.double(), row[1:], reduction="sum").item()
    return total / sum(len(row) - 1 for row in rows)


def next_tokens(rows):
    """As labels, which a model that isn't causal needs."""
    return [[*row[1:], -100] for row in rows]


def loss_without_head(model, rows, projection, head, n_heads=N_HEADS):
    def zeroed(_module, inputs):
        z = inputs[0].reshape(*inputs[0].shape[:2], n_heads, -1).clone()
        z[:, :, head] = 0
        return z.reshape(inputs[0].shape)

    with model.get_submodule(projection).register_forward_pre_hook(zeroed):
        return plain_loss(model, rows)


def loss_without_output(model, rows, name):
    def zeroed(_module, _inputs, output):
        return (0 * output[0], *output[1:]) if isinstance(output, tuple) else 0 * output

    with model.get_submodule(name).register_forward_hook(zeroed):
        return plain_loss(model, rows)
