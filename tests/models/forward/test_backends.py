"""One conformance suite: the same tiny GPT-2 behind every back end, against plain torch hooks."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mixlens as ml
from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller, Chunk
from mixlens.models.forward.backend import Site
from mixlens.models.forward.dispatch import backend_for
from mixlens.models.lens import transformer_lens
from tests.own_models import GPT, NAMES
from tests.tiny_families import (
    loss_without_head,
    loss_without_output,
    plain_loss,
    prompts,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.errors.MixlensWarning")

ROWS = prompts([12, 12, 9, 5])
TOKENS = torch.tensor(prompts([10] * 9, seed=1))
TASK = ml.MarkovMixture(n_chains=3, n_states=4, length=12)
KINDS = ["resid_pre", "pattern", "z", "attn_out", "resid_mid", "post", "mlp_out", "resid_post"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def gpt2():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def lens(gpt2, tmp_path_factory):
    gpt2.save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    torch.save(gpt2.state_dict(), folder / "bare.pt")
    return ml.load_checkpoint(folder / "bare.pt", folder / "config.json")


@pytest.fixture(scope="module")
def models(gpt2, lens):
    made = {"lens": lens, "hugging face": gpt2, "wrapped": ml.wrap(GPT.like(gpt2), **NAMES)}

    def model(name):
        if name not in made:
            with transformer_lens():
                from transformer_lens.model_bridge.sources._bridge_builder import (
                    build_bridge_from_module,
                )

                own = copy.deepcopy(gpt2)
                made[name] = build_bridge_from_module(own, "GPT2LMHeadModel", hf_config=own.config)
        return made[name]

    return model


@pytest.fixture(params=["lens", "hugging face", "wrapped", pytest.param("bridge", marks=slow)])
def model(request, models):
    return models(request.param)


def state(model):
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    modes = [(m.training, "forward" in vars(m)) for m in model.modules()]
    return hooks, modes, [float(weight.detach().sum()) for weight in model.parameters()]


def test_zero_ablation_of_ragged_prompts_equals_plain_hooks(model, gpt2):
    base = plain_loss(gpt2, ROWS)
    expected = {
        "0.1": loss_without_head(gpt2, ROWS, "transformer.h.0.attn.c_proj", 1),
        "2.3": loss_without_head(gpt2, ROWS, "transformer.h.2.attn.c_proj", 3),
        "mlp1": loss_without_output(gpt2, ROWS, "transformer.h.1.mlp"),
    }
    result = ml.ablate(model, ROWS, list(expected), ablation="zero")
    assert result["baseline"] == pytest.approx(base, abs=1e-5)
    np.testing.assert_allclose(result["effect"] + base, list(expected.values()), atol=1e-5)


def test_every_site_is_read_and_edited_alike(model, lens):
    chunk, sites = Chunk.whole(TOKENS[:2]), [Site(kind, 1) for kind in KINDS]
    own, other = Caller(model), Caller(lens)
    assert_close(own.recorded(chunk, sites), other.recorded(chunk, sites), atol=1e-4, rtol=0)
    for site in sites:
        edits = {site: lambda x: x.flip(0) * 0.5}
        assert_close(own(chunk, edits), other(chunk, edits), atol=1e-4, rtol=0, msg=str(site))
    assert_close(own.backend.W_O(1), lens.W_O[1], atol=1e-5, rtol=0)


def test_an_edited_pass_may_start_from_the_trace(model):
    backend, trace, select = backend_for(model), {}, TOKENS % 3 == 0
    with torch.no_grad():
        backend(TOKENS, select, None, trace)
        for site in (Site(kind, layer) for kind in KINDS for layer in (0, 2)):
            edits = {site: lambda x: x.flip(0)}
            whole = backend(TOKENS, None, edits)[select.flatten()]
            assert_close(backend(TOKENS, select, edits, trace), whole, atol=1e-4, rtol=0)


def test_a_failure_leaves_the_model_as_it_was(model):
    def fail(*_):
        raise KeyError("mine")

    model.train()
    before, random_state = state(model), torch.get_rng_state()
    with pytest.raises(KeyError, match="mine"):
        backend_for(model)(TOKENS, None, {Site("pattern", 1): fail})
    ml.ablate(model, TOKENS, "2.0", ablation="zero", positions=-2)
    after = state(model)
    model.eval()
    assert after == before
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_users_hook_acts_in_every_pass_and_stays(model, gpt2):
    first = (model.transformer.h if model is gpt2 else getattr(model, "model", model).blocks)[0].mlp

    def late(_module, _inputs, output):
        return torch.cat([output[:, :-1], 0 * output[:, -1:]], dim=1) * 2

    with gpt2.transformer.h[0].mlp.register_forward_hook(late):
        base = plain_loss(gpt2, ROWS)
        without = loss_without_head(gpt2, ROWS, "transformer.h.2.attn.c_proj", 0)
    with first.register_forward_hook(late):
        result = ml.ablate(model, ROWS, "2.0", ablation="zero")
        assert len(first._forward_hooks) == 1
    assert result["baseline"] == pytest.approx(base, abs=1e-5)
    assert result["effect"].item() == pytest.approx(without - base, abs=1e-5)


@pytest.mark.parametrize(
    ("tokens", "parts", "message"),
    [
        ([[1, -1, 2]], "0.0", "-1"),
        ([[1, 50, 2]], "0.0", "token 50 .* 50"),
        ([[1] * 66], "0.0", "66 tokens.* 64"),
        ([[1, 2.5]], "0.0", "2.5"),
        ([[1, 2]], "0.4", "no 0.4.* 4 heads"),
        ([[1, 2]], "3.0", "no 3.0.* 3 layers"),
    ],
)
def test_bad_input_is_named(model, tokens, parts, message):
    with pytest.raises(MixlensError, match=message):
        ml.ablate(model, tokens, parts, ablation="zero")


def _ablated(ablation, **options):
    parts = ["0.1", "mlp1", "mlp2.0:9", "1.* 2.0@3:"]
    return lambda m: ml.ablate(m, TOKENS, parts, ablation=ablation, draws=1, **options)["effect"]


FEW = {"n_sequences": 8}
ANALYSES = {
    "mean": _ablated("mean"),
    "noise": _ablated("noise"),
    "resample": _ablated("resample"),
    "patch": lambda m: ml.circuits.patch(m, TOKENS, TOKENS.flip(0), positions=-1)["effect"],
    "direct": lambda m: ml.circuits.logit_attribution(m, TOKENS)["attribution"],
    "table": lambda m: ml.qk_table(m, TOKENS, vocabulary=[2, 3], through="0.1")["score"],
    "attention": lambda m: ml.attention_maps(m, TOKENS, length=6)["attention"],
    "clamp": lambda m: ml.loss(ml.Clamp("1.2", pattern="uniform").apply(m), ROWS)["loss"],
    "steer": lambda m: ml.loss(ml.Steer("1.1", project_out=torch.arange(32.0)).apply(m), ROWS)[
        "loss"
    ],
    "decode": lambda m: (
        ml.decode(ml.Knockout("0.*", ablation="zero").apply(m), ROWS, max_new_tokens=3).tokens
    ),
    "probe": lambda m: ml.probe(m, TASK, n_sequences=40)["r2"],
    "attribute": lambda m: ml.attribute(m, TASK, describe="none", **FEW)["ood_kl_change"],
    "specialization": lambda m: ml.specialization(m, TASK, parts=["0.1"], draws=1, **FEW)["harm"],
    "faithfulness": lambda m: ml.circuits.faithfulness("0.* 1.2", m, TOKENS, metric="kl")[
        "faithfulness"
    ],
}


@slow
@pytest.mark.parametrize("name", ANALYSES)
def test_analyses_agree_between_back_ends(name, models):
    expected = ANALYSES[name](models("lens"))
    for other in ("hugging face", "wrapped", "bridge"):
        np.testing.assert_allclose(
            ANALYSES[name](models(other)), expected, atol=2e-3, err_msg=other
        )


@slow
def test_discovery_and_hypotheses_agree_between_back_ends(models):
    def outcome(model):
        circuit = ml.circuits.discover(model, TOKENS, method="gradients")
        claim = ml.circuits.check(ml.circuits.Faithful("0.* 1.*"), model, TOKENS, metric="kl")
        return ml.provenance(circuit)["settings"].get("circuit"), circuit, claim

    expected, actual = outcome(models("lens")), outcome(models("hugging face"))
    assert actual[0] == expected[0]
    for own, other in zip(actual[1:], expected[1:], strict=True):
        for name in (name for name in other if other[name].dtype.kind == "f"):
            np.testing.assert_allclose(own[name], other[name], atol=2e-3, err_msg=name)


@slow
@pytest.mark.parametrize("ablation", ["mean", "noise"])
def test_the_batch_size_changes_nothing(model, ablation):
    np.testing.assert_allclose(
        _ablated(ablation, batch_size=2)(model), _ablated(ablation)(model), atol=1e-5
    )


@slow
def test_the_full_circuit_is_the_model(model):
    whole = ml.circuits.Circuit.full(model).apply(model, TOKENS)
    with torch.no_grad():
        assert_close(whole(TOKENS).flatten(0, 1), backend_for(model)(TOKENS))


@slow
def test_a_graft_is_the_same_function_on_every_back_end(model, lens):
    def grafted(model):
        backend = backend_for(model)
        halved = {name: weight.detach() / 2 for name, weight in backend.parameters().items()}
        graft = ml.graft(model, backend.with_parameters(halved), "embed 0.1 1.* mlp2")
        return backend_for(graft)(TOKENS)

    assert_close(grafted(model), grafted(lens), atol=1e-4, rtol=0)


def test_a_wrapped_module_is_recorded_and_can_be_sent_to_a_worker(models):
    model = models("wrapped")
    results = [ml.loss(each, ROWS) for each in (model, pickle.loads(pickle.dumps(model)))]
    source = ml.provenance(results[0])["source"]
    assert source == ml.provenance(results[1])["source"]
    assert "wrap(GPT, heads='blocks.*.attn.c_proj'" in source["predictor"]
    assert source["weights_digest"]


def test_a_module_that_needs_a_wrap_says_so():
    with pytest.raises(MixlensError, match=r"not a GPT: .*mixlens\.wrap"):
        ml.knockout(GPT(), TOKENS)
