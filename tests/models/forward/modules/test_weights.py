"""Grafts and tables of Hugging Face models, against the modules' own arithmetic and plain hooks."""

import copy
import itertools
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers

import mixlens as ml
from tests.own_models import GPT
from tests.tiny_families import N_HEADS, VOCAB, WINDOW, prompts, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.errors.MixlensWarning")

PROMPTS, WORDS = torch.tensor(prompts([9] * 5)), [3, 7, 20]
PAIRS = torch.tensor(list(itertools.product(WORDS, repeat=2)))
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}
FIELDS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "llama": {"attention_bias": True, "rope_parameters": YARN},
}
# The blocks, their output projection, and what only their MLP uses.
LLAMA = "model.layers", "self_attn.o_proj", ("mlp", "post_attention_layernorm")
GEMMA_2 = *LLAMA[:2], ("mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm")
OLMO_2 = *LLAMA[:2], ("mlp", "post_feedforward_layernorm")
LINEAR = {
    "gpt2": ("transformer.h", "attn.c_proj", ("mlp", "ln_2")),
    "gpt_neo": ("transformer.h", "attn.attention.out_proj", ("mlp", "ln_2")),
    "gptj": ("transformer.h", "attn.out_proj", ("mlp",)),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", LLAMA[2]),
    "opt": ("model.decoder.layers", "self_attn.out_proj", ("fc1", "fc2", "final_layer_norm")),
    "phi": ("model.layers", "self_attn.dense", ("mlp",)),
    **dict.fromkeys(["llama", "mistral", "mixtral", "qwen2", "phi3", "gemma", "olmo"], LLAMA),
    "gpt_oss": LLAMA,
}
FAMILIES = LINEAR | {
    "bloom": ("transformer.h", "self_attention.dense", LLAMA[2]),
    "apertus": (*LLAMA[:2], ("mlp", "feedforward_layernorm")),
    **dict.fromkeys(["qwen3", "olmoe"], LLAMA),
    **dict.fromkeys(["gemma2", "gemma3_text"], GEMMA_2),
    **dict.fromkeys(["olmo2", "olmo3"], OLMO_2),
}
FINAL_NORMS = ".ln_f", ".norm", ".final_layer_norm", ".final_layernorm"


def each_of(families):
    marked = [pytest.param(f, marks=[] if f == "gpt2" else pytest.mark.slow) for f in families]
    return pytest.mark.parametrize("family", marked)


def model_of(family, **fields):
    return tiny_model(family, **FIELDS.get(family, {}) | fields)


def moved(model, only=lambda name: True):
    """A copy in which these weights differ."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for name, weight in other.named_parameters():
        change = 0.1 * torch.randn(weight.shape, generator=generator)
        weight.data += change if only(name) else 0
    return other


def module(model, family, layer, index):
    blocks = model.get_submodule(FAMILIES[family][0])
    return blocks[layer] if index is None else blocks[layer].get_submodule(FAMILIES[family][index])


@torch.no_grad()
def heads_of(model, family, layer, tokens=PROMPTS):
    seen = []
    with module(model, family, layer, 1).register_forward_pre_hook(lambda _, z: seen.append(z[0])):
        model(tokens)
    return seen[0].reshape(*tokens.shape, N_HEADS, -1)


@each_of(FAMILIES)
@torch.no_grad()
def test_a_graft_takes_the_weights_of_its_parts_and_no_others(family):
    model, (blocks, _, of_mlp) = model_of(family), FAMILIES[family]
    donor, before = moved(model), model(PROMPTS).logits

    def taken(parts):
        pairs = zip(
            ml.graft(model, donor, parts).parameters(), donor.named_parameters(), strict=True
        )
        return {name for own, (name, other) in pairs if own.equal(other)}

    layer = {name for name, _ in model.named_parameters() if name.startswith(f"{blocks}.1.")}
    mlp = {name for name in layer if name.removeprefix(f"{blocks}.1.").split(".")[0] in of_mlp}
    shared = {name for name in layer if of_mlp == ("mlp",) and ("ln_1" in name or "norm" in name)}
    assert taken("mlp1") == mlp
    assert taken("1.*") == layer - mlp - shared
    assert taken("1.* mlp1") == layer
    everything = ml.graft(model, donor, "embed 0.* 1.* 2.* mlp0 mlp1 mlp2 unembed")
    torch.testing.assert_close(everything(PROMPTS).logits, donor(PROMPTS).logits)
    assert type(everything) is type(model)
    assert model(PROMPTS).logits.equal(before)


@each_of(FAMILIES)
@torch.no_grad()
def test_grafted_heads_compute_and_write_what_the_donors_do(family):
    model, (blocks, projection, _) = model_of(family), FAMILIES[family]
    names = ("q_proj", "k_proj", "v_proj", "c_attn", "query_key_value", f"{projection}.weight")
    donor = moved(model, lambda n: n.startswith(f"{blocks}.1.") and any(x in n for x in names))
    if family in ("olmoe", "olmo2", "olmo3"):  # a norm over all heads would mix the two models
        for each in (model, donor):
            attention = module(each, family, 1, None).self_attn
            attention.q_norm = attention.k_norm = torch.nn.Identity()
    grafted, is_donors = ml.graft(model, donor, "1.2 1.3"), torch.arange(N_HEADS)[:, None] >= 2
    own, donated, z = (heads_of(each, family, 1) for each in (model, donor, grafted))
    assert (own - donated).abs().amax(dim=(0, 1, 3)).min() > 0.01
    torch.testing.assert_close(z, donated.where(is_donors, own))

    def written(model, z):
        return module(model, family, 1, 1)(z.flatten(2))

    change = written(donor, z * is_donors) - written(model, z * is_donors)
    torch.testing.assert_close(written(grafted, z), written(model, z) + change)


def test_a_shared_key_stays_unless_all_its_heads_are_grafted():
    model = tiny_model("llama")
    attention, own = (
        m.model.layers[1].self_attn for m in (ml.graft(model, moved(model), "1.1"), model)
    )
    assert attention.k_proj.weight.equal(own.k_proj.weight)
    assert (attention.q_proj.weight != own.q_proj.weight).any(dim=1).nonzero()[:, 0].tolist() == [
        *range(8, 16)
    ]


def test_a_tied_embedding_is_untied_and_stays_so(tmp_path):
    model = tiny_model("gpt2")
    ml.graft(model, donor := moved(model), "embed").save_pretrained(tmp_path)
    grafted = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert grafted.lm_head.weight.equal(model.lm_head.weight)
    for name in ("wte.weight", "wpe.weight"):
        assert grafted.transformer.get_parameter(name).equal(donor.transformer.get_parameter(name))
    assert model.config.tie_word_embeddings


def test_a_wrapped_module_is_grafted_and_tabulated_like_the_model_that_it_copies():
    gpt2 = tiny_model("gpt2")
    pairs = [(gpt2, moved(gpt2)), (ml.wrap(GPT.like(gpt2)), ml.wrap(GPT.like(moved(gpt2))))]
    grafted = [ml.graft(*pair, "0.1 mlp1 unembed") for pair in pairs]
    torch.testing.assert_close(grafted[1](PROMPTS), grafted[0](PROMPTS).logits, atol=1e-4, rtol=0)
    tables = [ml.qk_table(each, PROMPTS, vocabulary=WORDS)["score"] for each in grafted]
    np.testing.assert_allclose(*tables, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "parts", "message"),
    [
        ("opt", {"do_layer_norm_before": False}, "mlp1", "isn't clear which part .*layer_norm"),
        ("deepseek_v3", {}, "1.0", r'single heads have no known weights.*"1\.\*"'),
    ],
)
def test_weights_of_an_unknown_part_are_refused(family, fields, parts, message):
    model = tiny_model(family, **fields)
    with pytest.raises(ml.MixlensError, match=message):
        ml.graft(model, moved(model), parts)
    ml.graft(model, moved(model), "1.* mlp1")


def test_another_activation_is_another_architecture():
    with pytest.raises(ml.MixlensError, match="activation_function is gelu_new against relu"):
        ml.graft(tiny_model("gpt2"), tiny_model("gpt2", activation_function="relu"), "mlp0")


def with_heads_at_their_means(stack, model, family, layers):
    for layer, mean in [(i, heads_of(model, family, i).mean(dim=(0, 1))) for i in layers]:
        hook = module(model, family, layer, 1).register_forward_pre_hook
        stack.enter_context(hook(lambda _, z, mean=mean: mean.flatten().expand_as(z[0])))


@each_of(LINEAR)
@torch.no_grad()
def test_scores_give_the_models_own_attention(family):
    """The ratio of a query's attention on two keys is the exponential of their scores' difference."""
    model = model_of(family)
    table = ml.qk_table(model, PROMPTS, vocabulary=WORDS, offsets=[0, 3], position=7)["score"]
    eager, tokens = model_of(family, attn_implementation="eager"), torch.full((len(PAIRS), 8), 5)
    tokens[:, [7, 4]] = PAIRS
    for layer in range(3):
        with ExitStack() as stack:
            with_heads_at_their_means(stack, eager, family, range(layer))
            logs = eager(tokens, output_attentions=True).attentions[layer][:, :, 7].log()
        own = table.values[layer * N_HEADS : (layer + 1) * N_HEADS]
        differences = own[:, 1] - own[:, 0].diagonal(axis1=1, axis2=2)[:, :, None]
        expected = (logs[..., 4] - logs[..., 7]).T.reshape(N_HEADS, 3, 3)
        assert expected.abs().max() > 0.1
        np.testing.assert_allclose(differences, expected, atol=2e-4)


@each_of([family for family in LINEAR if family != "gpt_oss"])  # whose sinks take attention
@torch.no_grad()
def test_logits_are_what_a_head_writes_when_it_sees_one_token(family):
    model, norms = model_of(family), []
    result = ml.ov_table(model, PROMPTS, heads="1.2", vocabulary=WORDS, position=0)
    with ExitStack() as stack:
        with_heads_at_their_means(stack, model, family, [0])
        z = heads_of(model, family, 1, torch.tensor(WORDS)[:, None])
    z[:, :, [0, 1, 3]] = 0
    project = module(model, family, 1, 1)
    written = project(z.flatten(2)) - project(0 * z.flatten(2))
    final = next(
        m for n, m in model.named_modules() if n.endswith(FINAL_NORMS) and "layers" not in n
    )
    with final.register_forward_pre_hook(lambda _, x: norms.append(x[0])):
        model(PROMPTS)

    def scale(x):
        x = x if "RMS" in type(final).__name__ else x - x.mean(dim=-1, keepdim=True)
        return x.square().mean(dim=-1, keepdim=True).sqrt()

    unembed = model.get_output_embeddings()
    logits = unembed(final(1e3 * written)) - unembed(final(0 * written))
    logits = (logits * scale(written) / scale(norms[0]).median())[:, 0]
    expected = (logits - logits.mean(dim=1, keepdim=True))[:, WORDS]
    np.testing.assert_allclose(result["logit"][0], expected, atol=1e-4)


def as_transformer_lens(gpt2, folder):
    gpt2.config.save_pretrained(folder)
    torch.save(gpt2.state_dict(), folder / "bare.pt")
    return ml.load_checkpoint(folder / "bare.pt")


@pytest.mark.slow
def test_every_path_agrees_with_transformer_lens(tmp_path):
    model = model_of("gpt2")
    lens = as_transformer_lens(model, tmp_path)
    for mlps, through in itertools.product([True, False], [None, "0.1 1.3"]):
        options = {"vocabulary": WORDS, "mlps": mlps, "through": through, "back": 2}
        for table, name in ((ml.qk_table, "score"), (ml.ov_table, "logit")):
            tables = (table(each, PROMPTS, **options)[name] for each in (model, lens))
            np.testing.assert_allclose(*tables, atol=1e-4)
    scores = (ml.composition_scores(each, draws=40)["score"] for each in (model, lens))
    np.testing.assert_allclose(*scores, atol=1e-5)
    task, donor = ml.MarkovMixture(n_chains=2, n_states=3, length=10), moved(model)
    pairs = (donor, model), (as_transformer_lens(donor, tmp_path), lens)
    options = {"controls": False, "n_sequences": 8}
    changes = (ml.graft_sweep(a, task, into=b, **options)["loss_change"] for a, b in pairs)
    np.testing.assert_allclose(*changes, atol=1e-4)


@each_of(["llama", "qwen3"])
def test_composition_is_that_of_the_projections(family):
    model = model_of(family)
    first, last = (model.model.layers[layer].self_attn for layer in (0, 2))
    ov = first.o_proj.weight[:, 24:32] @ first.v_proj.weight[8:16]
    qk = last.q_proj.weight[8:16].T @ last.k_proj.weight[:8]
    scores = ml.composition_scores(model, fold_norms=False, draws=40)["score"]
    expected = ((qk @ ov).norm() / qk.norm() / ov.norm()).item()
    assert scores.sel(kind="K", writer="0.3", reader="2.1") == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "options", "message"),
    [
        ("qwen3", {}, {}, "aren't linear"),
        ("bloom", {}, {}, "aren't linear"),
        ("olmo", {"clip_qkv": 8.0}, {}, "aren't linear"),
        ("vaultgemma", {"final_logit_softcapping": None}, {}, "aren't linear"),
        ("gemma2", {}, {}, "add up"),
        ("mistral", {}, {"offsets": WINDOW}, f"offsets below {WINDOW}"),
        ("gpt_neo", {}, {"offsets": WINDOW}, f"layer 1 see offsets below {WINDOW}"),
        ("gpt2", {}, {"vocabulary": [VOCAB]}, "tokens 0 to 49"),
    ],
)
def test_tables_that_would_be_wrong_are_refused(family, fields, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.qk_table(model_of(family, **fields), PROMPTS, **options)
