"""The analyses on real-valued tasks, against planted answers and plain arithmetic."""

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.studies.measuring import Measurement
from mixlens.studies.outputs import write_analysis
from mixlens.written import OutputFolder

TASK = ml.RegressionMixture(8, dimension=2, n_pairs=6, noise_variance=0.25)
DMMSE, RIDGE = TASK.mechanisms().values()
BATCH = TASK.sample(40)


def blend(dmmse, ridge):
    return lambda tokens: dmmse * DMMSE(tokens) + ridge * RIDGE(tokens)


def wild_at_each_y(tokens):
    """Ridge, with nonsense where a model isn't trained."""
    return RIDGE(tokens) + 50 * (torch.arange(tokens.shape[1]) % 2)[:, None]


class Drift:
    """A user's task in another layout, with two outputs: noisy readings of a point from N(0, I)."""

    d_vocab, d_vocab_out, length, scored_tokens = 2, 2, 8, (0, 1)
    output = ml.Gaussian(4.0)

    def sample(self, n, *, seed=0):
        generator = torch.Generator().manual_seed(seed)
        point = torch.randn(n, 1, 2, generator=generator)
        readings = point + 2 * torch.randn(n, 9, 2, generator=generator)
        mask = torch.ones(n, 8, dtype=torch.bool)
        return ml.Batch(readings[:, :-1], readings[:, 1:], mask, truth=point.expand(-1, 8, -1))

    sample_ood = sample

    def bayes(self, tokens):
        return tokens.cumsum(dim=1) / (torch.arange(tokens.shape[1]) + 5)[:, None]

    def mechanisms(self):
        return {"mean": self.bayes, "last": lambda tokens: tokens / 5}


@pytest.mark.parametrize("weights", [(0.3, 0.7), (0.6, 0.25), (0.0, 1.0)])
def test_a_planted_blend_is_recovered(weights):
    fit = ml.decompose(blend(*weights), TASK, space="both", n_sequences=40)
    assert fit["mechanism"].values.tolist() == ["dMMSE", "ridge", "zero"]
    assert fit["weight"].values == pytest.approx([*weights, 1 - sum(weights)], abs=0.02)
    assert fit["space"] == "prediction"
    assert fit["predicted_ood_kl"].item() == pytest.approx(fit["ood_kl"].item(), rel=1e-3)


def test_a_free_scale_is_recovered_and_a_missing_mechanism_shows():
    fit = ml.decompose(blend(0.6, 0.9), TASK, scale="free", n_sequences=40)
    assert fit["weight"].values == pytest.approx([0.4, 0.6, 0], abs=0.02)
    assert fit["sharpness"].values[:2] == pytest.approx(1.5, abs=0.02)
    assert not ml.decompose(lambda tokens: tokens[..., 1:2] ** 2, TASK, n_sequences=40)["explained"]
    left = ml.residuals(lambda tokens: RIDGE(tokens) + 0.5, TASK, n_sequences=100)
    assert left["residual"].mean().item() == pytest.approx(0.5, abs=0.05)


def test_loss_is_the_squared_error_and_kl_that_of_two_normal_distributions():
    predicted, y = RIDGE(BATCH.tokens)[:, ::2, 0], BATCH.tokens[:, 1::2, 0]
    error = (predicted - y).square().mean().item()
    for data in (BATCH, BATCH.tokens, BATCH.tokens.double().numpy(), BATCH.tokens.tolist()):
        result = ml.loss(wild_at_each_y, data)
        assert result["loss"].item() == pytest.approx(error, rel=1e-5)
    assert ml.plots.by_position(result).get_ylabel() == "squared error"
    normals = (torch.distributions.Normal(m, 0.5) for m in (BATCH.truth[:, ::2, 0], predicted))
    expected = torch.distributions.kl_divergence(*normals).mean().item()
    assert ml.kl(wild_at_each_y, BATCH)["kl"].item() == pytest.approx(expected, rel=1e-5)


def test_ragged_prompts_take_a_label_each():
    prompts = [BATCH.tokens[0, :5], BATCH.tokens[1, :9]]
    errors = [(RIDGE(prompt[None])[0, -1, 0] - 0.5) ** 2 for prompt in prompts]
    result = ml.loss(RIDGE, prompts, labels=[0.5, 0.5], positions=-1)
    assert result["loss"].item() == pytest.approx(np.mean(errors), rel=1e-5)


def test_a_users_task_conforms_and_keeps_its_variance():
    task = Drift()
    ml.testing.check_task(task, n_sequences=300)
    mean, last = task.mechanisms().values()
    fit = ml.decompose(lambda x: 0.8 * mean(x) + 0.2 * last(x), task, n_sequences=200)
    assert fit["weight"].values == pytest.approx([0.8, 0.2, 0], abs=0.02)
    # Predicting 0 misses each of the two coordinates by a variance of 1.
    assert fit["mechanism_id_kl"].sel(mechanism="zero").item() == pytest.approx(2 / 8, rel=0.2)
    assert ml.statistics_used(last, task, n_sequences=60)["reads"] == "token"
    own = {"sum": lambda tokens: tokens.cumsum(dim=1)}
    assert ml.statistics_used(mean, task, statistics=own, n_sequences=200)["reads"] == "sum"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"output": None}, "need the attribute output"),
        ({"bayes": lambda _, tokens: tokens / 5}, "disagrees with bayes"),
        ({"mechanisms": lambda _: {"next": lambda x: x.roll(-1, 1)}}, "next looks ahead"),
    ],
)
def test_check_task_finds_a_planted_fault(change, problem):
    with pytest.raises(ml.MixlensError, match=problem):
        ml.testing.check_task(type("Faulty", (Drift,), change)())


def gradient_step(tokens):
    sums = (tokens[:, ::2, 1:] * tokens[:, 1::2, :1]).cumsum(dim=1).roll(1, 1)
    sums[:, 0] = 0
    return (tokens[:, ::2, 1:] * sums / 6).sum(dim=-1, keepdim=True).repeat_interleave(2, dim=1)


@pytest.mark.parametrize(
    ("predictor", "reads"),
    [
        (lambda tokens: 0 * tokens[..., :1], "nothing"),
        (lambda tokens: tokens[..., 1:2] - tokens[..., 2:], "token"),
        (gradient_step, "XtY"),
        (RIDGE, "XtX and XtY"),
    ],
)
def test_statistics_used_names_what_a_predictor_reads(predictor, reads):
    assert ml.statistics_used(predictor, TASK, n_sequences=200)["reads"] == reads


def test_identify_speaks_of_predictions():
    result = ml.identify(blend(0, 1.5), TASK, n_sequences=100)
    assert result["algorithm"] == "amplified ridge"
    assert "prior doesn't apply" in (answer := result["answer"].item())
    assert not {"logits", "counts", "uniform"} & set(answer.split())


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: ml.loss(RIDGE, TASK, positions=-1), "only each x has one"),
        (lambda: ml.kl(RIDGE, TASK, positions=-1), "only each x has one"),
        (lambda: ml.decompose(RIDGE, TASK, positions=-1), "only each x has one"),
        (lambda: ml.kl(RIDGE, BATCH.tokens, reference=DMMSE, positions=-1), "only each x has one"),
        (lambda: ml.implicit_prior(RIDGE, TASK), "RegressionMixture"),
        (lambda: ml.loss(RIDGE, BATCH.tokens + 1), "any other layout need labels"),
        (lambda: ml.loss(RIDGE, BATCH.tokens, labels=[1.0]), "labels have the shape"),
        (lambda: ml.loss(RIDGE, BATCH.tokens / 0), "NaN or an infinity"),
        (lambda: ml.loss(lambda tokens: tokens, TASK), "predictor returns 3"),
        (lambda: ml.decompose(RIDGE, TASK, [[0, 1]] * 8), "this task is real-valued"),
        (lambda: ml.decompose(RIDGE, TASK, BATCH.tokens[..., :2]), "a token has 2 numbers"),
        (lambda: ml.decompose(RIDGE, ml.CoinMixture(), BATCH.tokens), "the task predicts tokens"),
        (lambda: ml.decompose(RIDGE, ml.CoinMixture(), space="prediction"), "space"),
        (lambda: ml.decode(RIDGE, BATCH, max_new_tokens=1), "decode needs discrete tokens"),
        (lambda: ml.counterfactuals(Drift(), Drift().sample(2)), "give your own pairs"),
        (lambda: ml.Gaussian(0), "variance must be above 0"),
    ],
)
def test_what_has_no_meaning_is_refused(call, problem):
    with pytest.raises(ml.MixlensError, match=problem):
        call()


def test_real_prompts_are_read_from_files(tmp_path):
    np.save(tmp_path / "prompts.npy", BATCH.tokens.numpy())
    torch.save({"tokens": BATCH.tokens, "labels": BATCH.targets}, tmp_path / "prompts.pt")
    expected = ml.loss(RIDGE, BATCH)["loss"]
    labels = ml.read_tokens(tmp_path / "prompts.pt", kind="labels")
    for name in ("prompts.npy", "prompts.pt"):
        assert ml.loss(RIDGE, ml.read_tokens(tmp_path / name), labels=labels)["loss"] == expected


class Regressor(torch.nn.Module):
    """A user's own causal transformer."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.read_in, self.read_out = nn.Linear(3, 8), nn.Linear(8, 1)
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, tokens):
        x = self.read_in(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        z = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.read_out(x + self.proj(z.transpose(1, 2).flatten(2)))


def squared_error(outputs):
    return (outputs[:, ::2, 0] - BATCH.tokens[:, 1::2, 0]).square().mean().item()


@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_a_knockout_of_a_users_module_equals_plain_hooks(ablation):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = Regressor()
    result = ml.knockout(ml.wrap(module, heads="proj", n_heads=2), BATCH.tokens, ablation=ablation)

    def second_head(_, args):
        z = args[0].clone()
        z[..., 4:] = z[..., 4:].mean(dim=0) * (ablation == "mean")
        return z

    before = squared_error(module(BATCH.tokens))
    with module.proj.register_forward_pre_hook(second_head):
        change = squared_error(module(BATCH.tokens)) - before
    assert result["effect"].sel(layer=0, head=1).item() == pytest.approx(change, abs=1e-5)
    assert abs(change) > 1e-3
    assert ml.loss(module.double(), BATCH)["loss"].item() == pytest.approx(before, rel=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    shape = {"n_layers": 2, "d_model": 8, "n_heads": 2}
    return ml.train(TASK, tmp_path_factory.mktemp("real") / "run", model=shape, steps=10)


def test_a_commands_knockout_on_a_file_of_prompts_equals_plain_hooks(run, tmp_path, cli):
    np.save(path := tmp_path / "prompts.npy", BATCH.tokens.numpy())
    flags = ["--tokens", path, "--ablation", "zero", "--checkpoints", "1", "--json"]
    rows = cli("knockout", run.path, *flags).json()
    model = run.load()
    hook = "blocks.1.attn.hook_z", lambda z, hook: z * torch.tensor([[1.0], [0.0]])
    after = squared_error(model.run_with_hooks(BATCH.tokens, fwd_hooks=[hook]))
    change = after - squared_error(model(BATCH.tokens))
    assert rows[-1]["effect"] == pytest.approx(change, abs=1e-5)
    assert abs(change) > 1e-4


def test_a_model_refuses_the_other_kind_of_token(run):
    with pytest.raises(ml.MixlensError, match="this model reads real numbers"):
        ml.loss(run.load(), [[0, 1, 2]])
    with pytest.raises(ml.MixlensError, match="this model reads discrete tokens"):
        ml.loss(ml.circuits.induction_model(), TASK)


def test_analyses_of_parts_agree_with_knocking_out_by_hand(run):
    model, options = run.load(), {"n_sequences": 40}
    without = ml.Knockout("mlp1", ablation="zero").apply(model)
    before, after = (ml.decompose(each, TASK, **options) for each in (model, without))
    parts = ml.attribute(model, TASK, ablation="zero", describe="none", **options).sel(layer=1)
    for name in ("weight", "ood_kl"):
        change = (after[name] - before[name]).values
        assert parts[f"mlp_{name}_change"].values == pytest.approx(change, abs=1e-4)
    grafts = ml.graft_sweep(run.load(0), TASK, into=model, parts="mlp1", controls=False, **options)
    assert grafts["loss"].item() == pytest.approx(squared_error(model(BATCH.tokens)), rel=1e-5)
    mechanisms = torch.stack([f(BATCH.tokens)[:, ::2].flatten() for f in (DMMSE, RIDGE)], dim=1)
    predicted = model(BATCH.tokens)[:, ::2].flatten().detach()
    expected = np.linalg.lstsq(mechanisms.double(), predicted.double())[0]
    split = ml.decompose_logits(model, TASK, **options)["coefficient"]
    assert split.sum("part").values == pytest.approx(expected, abs=1e-4)


REFUSED = {"prior", "probes", "qk_table", "ov_table", "response", "span", "profile"}
REFUSED |= {"markov_test", "grammar", "best_specialization", "behaviour", "sharing"}
REFUSED |= {"logit_attribution", "emergence"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_runs_and_is_drawn_or_is_refused_before_training(name, run, tmp_path):
    entry, circuit = ANALYSES[name], {"circuit": "0.1 1.0"}
    options = {
        "faithfulness": circuit,
        "hypothesis": {"hypothesis": {"kind": "necessity", **circuit}},
    }.get(name, {})
    measurement = Measurement.parse(entry, {"checkpoints": 2, **options})
    shape = ml.ModelConfig(n_layers=2, d_model=8, n_heads=2)
    if name in REFUSED:
        with pytest.raises(ml.MixlensError, match=r"discrete tokens|RegressionMixture"):
            measurement.check(TASK, shape)
        return
    measurement.check(TASK, shape)
    result = measurement.with_sequences(24).run(run)
    assert (result["status"] == "ok").all()
    assert result[entry.main].notnull().any()
    write_analysis(OutputFolder(tmp_path), entry, result, figures={})
    assert list(entry.figures(result)) or entry.plots() == []
