"""Clamps, steering and knockouts of neurons, against plain hooks and planted answers."""

import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp.cache import Cache
from mixlens.interp.computing import adjusted
from mixlens.models import lens
from tests.both_versions import with_every_hook

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.errors.MixlensWarning")
RANDOM = torch.Generator().manual_seed(0)
TOKENS, OTHERS = torch.randint(4, (2, 16, 8), generator=RANDOM)
VECTOR, *SPAN = torch.randn(3, 8, generator=RANDOM)
DEPENDENT = torch.stack([*SPAN, -SPAN[0] - SPAN[1]])
PROJECTOR = torch.linalg.pinv(torch.stack(SPAN)) @ torch.stack(SPAN)
TASK = ml.MarkovMixture(n_states=4, length=8)


def tiny(**options):
    shape = {"d_model": 8, "d_head": 4, "n_heads": 2, "n_layers": 2, "n_ctx": 8, "d_vocab": 4}
    model = lens.empty_model(shape | {"d_mlp": 6, "act_fn": "gelu"} | options)
    generator = torch.Generator().manual_seed(0)
    weights = lens.parameters_of(model)
    for name, weight in weights.items():
        unbiased = "gated_mlp" in options and ".mlp.b_" in name  # as a bridge's gated MLP is
        weights[name] = torch.randn(weight.shape, generator=generator) * (0 if unbiased else 0.6)
    lens.set_parameters(model, weights)
    return model.requires_grad_(False)


MODEL = tiny()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def by_hook(model, name, edit):
    def hook(x, hook):
        x = x.clone()
        edit(x)
        return x

    return model.run_with_hooks(TOKENS, fwd_hooks=[(f"blocks.{name}", hook)])


def same_token(tokens):
    keys = (tokens[:, :, None] == tokens[:, None]).tril()
    return keys / keys.sum(dim=-1, keepdim=True)


@pytest.mark.parametrize(
    "options", [{}, {"n_key_value_heads": 1}, {"attention_dir": "bidirectional"}]
)
def test_clamps_equal_a_hook_and_show_in_the_maps(options):
    def edit(pattern):
        pattern[:, 1] = torch.ones(8, 8).tril() / torch.arange(1, 9)[:, None]
        pattern[:, 1, 4:] = same_token(TOKENS)[:, 4:]

    model = tiny(**options)
    clamped = ml.Clamp("0.1", pattern=same_token, at="50%:").apply(ml.Clamp("0.1").apply(model))
    close(clamped(TOKENS), by_hook(model, "0.attn.hook_pattern", edit))
    shown = ml.attention_maps(clamped, TOKENS)["attention"].sel(layer=0, head=1).values
    close(torch.tensor(shown[4:]), same_token(TOKENS)[0, 4:])


@pytest.mark.parametrize(
    ("parts", "stream", "name"),
    [
        ("0.1", False, "0.attn.hook_result"),
        ("1.*", False, "1.attn.hook_result"),
        ("mlp1", False, "1.hook_mlp_out"),
        ("embed", False, "0.hook_resid_pre"),
        ("1.*", True, "1.hook_resid_mid"),
        ("mlp0", True, "0.hook_resid_post"),
        ("mlp1", True, "1.hook_resid_post"),
    ],
)
def test_steering_equals_a_hook(parts, stream, name):
    def edit(x):
        x = x[:, 2:5, None] if x.ndim == 3 else x[:, 2:5, int(parts == "0.1") :]
        x += 2 * VECTOR / x.shape[2] - x @ PROJECTOR

    expected = by_hook(with_every_hook(MODEL), name, edit)
    span = xr.DataArray(DEPENDENT.T, dims=["d_model", "component"])
    common = {"stream": stream, "at": "2:5"}
    close(
        ml.Steer(parts, VECTOR, scale=2, project_out=span, **common).apply(MODEL)(TOKENS), expected
    )
    projected = ml.Steer(parts, project_out=SPAN, **common).apply(MODEL)
    close(ml.Steer(parts, 2 * VECTOR, **common).apply(projected)(TOKENS), expected)


def test_projections_of_heads_compose_with_each_other_and_with_knockouts():
    first, second, both = (ml.Steer(parts, project_out=SPAN) for parts in ("0.0", "0.1", "0.*"))
    zero = ml.Knockout("0.0", ablation="zero")
    close(second.apply(first.apply(MODEL))(TOKENS), both.apply(MODEL)(TOKENS))
    close(both.apply(first.apply(MODEL))(TOKENS), both.apply(MODEL)(TOKENS))
    close(zero.apply(first.apply(MODEL))(TOKENS), zero.apply(MODEL)(TOKENS))
    with pytest.raises(ml.MixlensError, match="steered already"):
        first.apply(both.apply(MODEL))
    with pytest.raises(ml.MixlensError, match="a Steer projects"):
        ml.circuits.path_patch(both.apply(MODEL), TOKENS, OTHERS)


@pytest.mark.parametrize("gated", [False, True])
def test_knockouts_of_neurons_equal_a_hook(gated):
    model, name, neurons = tiny(gated_mlp=gated), "1.mlp.hook_post", [1, 2, 5]
    others = model.run_with_cache(OTHERS)[1][f"blocks.{name}"]
    values = {"zero": 0 * others, "mean": others.mean(0, keepdim=True), "counterfactual": others}

    def without(parts, ablation):
        return ml.Knockout(parts, ablation=ablation, at="3:").apply(model, OTHERS)(TOKENS)

    for ablation, new in values.items():

        def edit(x, new=new):
            x[:, 3:, neurons] = new[:, 3:, neurons]

        close(without("mlp1.1:3 mlp1.5", ablation), by_hook(model, name, edit))
    model.blocks[1].mlp.W_out[0] = 0
    for ablation in ("noise", "matched_noise", "resample"):
        close(without("mlp1.0", ablation), model(TOKENS))
        assert (without("mlp1.1", ablation) - model(TOKENS)).abs().max() > 1e-2


def test_a_sweep_of_neurons_finds_the_only_one_that_writes():
    model = tiny()
    model.blocks[0].mlp.W_out.zero_()
    model.blocks[1].mlp.W_out[torch.arange(6) != 4] = 0
    effect = ml.ablate(model, TOKENS, "neurons", ablation="mean", metric="kl")["effect"]
    assert effect["part"][abs(effect) > 1e-6].values.tolist() == ["mlp1.4"]
    late = ml.ablate(model, TOKENS, ["mlp1.4@5:"], ablation="zero")["effect"].item()
    assert (
        late == ml.ablate(model, TOKENS, "mlp1.4", ablation="zero", at="5:")["effect"].item() != 0
    )


def test_analyses_see_what_they_see_under_the_users_own_hooks():
    def clamp(pattern, hook):
        return torch.stack(
            [pattern[:, 0], torch.eye(pattern.shape[-1]).expand_as(pattern[:, 0])], 1
        )

    hooked = tiny()
    hooked.add_hook("blocks.1.attn.hook_pattern", clamp)
    hooked.add_hook("blocks.0.hook_attn_out", lambda x, hook: x + VECTOR)
    hooked.add_hook("blocks.0.mlp.hook_post", lambda x, hook: x * (torch.arange(6) != 2))
    edited = ml.Clamp("1.1", pattern=lambda tokens: torch.eye(tokens.shape[1])).apply(MODEL)
    edited = ml.Knockout("mlp0.2", ablation="zero").apply(ml.Steer("0.*", VECTOR).apply(edited))
    ragged = [row[: 5 + i % 4].tolist() for i, row in enumerate(TOKENS)]
    for analyse in (
        lambda m: ml.decompose(m, TASK, n_sequences=8)["weight"],
        lambda m: ml.knockout(m, ragged, ablation="mean", batch_size=7)["effect"],
        lambda m: ml.circuits.patch(m, TOKENS, OTHERS)["effect"],
        lambda m: ml.circuits.path_patch(m, TOKENS, OTHERS, receivers="1.1.v")["effect"],
        lambda m: ml.circuits.faithfulness("0.0 1.1 mlp1", m, TOKENS)["kl"],
        lambda m: xr.DataArray(ml.decode(m, TOKENS[:, :3], max_new_tokens=4).tokens),
    ):
        xr.testing.assert_allclose(analyse(edited), analyse(hooked), atol=1e-3)
    assert not any(module._forward_hooks for module in MODEL.modules())


def test_clamps_find_what_the_planted_heads_do():
    model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=48)
    tokens = task.sample(20, seed=0).tokens

    def kl(parts, pattern):
        p, q = (
            m(tokens)[:, 24:].log_softmax(-1)
            for m in (model, ml.Clamp(parts, pattern=pattern).apply(model))
        )
        return (p.exp() * (p - q)).sum(dim=-1).mean()

    assert kl("0.0", "previous_token") < 1e-3
    assert min(kl("0.0", "uniform"), kl("1.0", "uniform"), kl("1.0", "previous_token")) > 0.05


def test_task_vectors_steer_the_planted_retrieval_and_random_ones_dont():
    task = ml.MarkovMixture(n_chains=4, n_states=4, length=48)
    model, tokens = ml.circuits.retrieval_model(task), task.sample(20, seed=1).tokens
    theta = ml.task_vectors(model, task, positions="50%:", n_sequences=200)["vector"].sel(
        after="1.*"
    )

    def kl(vectors):
        steered = ml.Steer("1.*", vectors[1], project_out=vectors, stream=True).apply(model)
        p = torch.as_tensor(task.matrices)[1][tokens]
        return (p.xlogy(p) - p * steered(tokens).log_softmax(-1)).sum(dim=-1)[:, 24:].mean()

    shuffled = theta[:, torch.randperm(theta.shape[1], generator=RANDOM).numpy()]
    assert kl(theta) < 0.05 < kl(shuffled)


def test_a_series_and_a_sweep_keep_their_results_apart_in_the_cache(tmp_path):
    run = ml.train(TASK, tmp_path / "seed=0", steps=2).thinned(1)
    ones = torch.arange(run.load().cfg.d_model)
    values = [ml.Clamp("0.*"), ml.Steer("mlp0", ones), ml.Steer("mlp0", -ones), ml.Knockout("mlp0")]

    def loss(source):
        with adjusted(cache=Cache("loss")):
            return float(ml.loss(source, TASK, n_sequences=8)["loss"].values.flat[-1])

    assert loss(run) == loss(run.load())
    for value in values:
        assert loss(value.apply(run)) == loss(
            value.apply(run.load(), *[TASK] * (value is values[-1]))
        )
    assert len(list((run.path / "cache").iterdir())) == 5
    assert (
        loss(values[1].apply(ml.open_sweep(tmp_path)))
        == loss(values[1].apply(run).load())
        != loss(run)
    )


def clamped_to(function):
    return lambda: ml.Clamp("0.0", pattern=function).apply(MODEL)(TOKENS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ml.Clamp("0.0", pattern="inducton"), "induction"),
        (lambda: ml.Clamp("mlp0"), "no attention"),
        (lambda: ml.Clamp("0.2").apply(MODEL), "2 heads"),
        (clamped_to(lambda tokens: tokens), "returned the shape"),
        (clamped_to(lambda tokens: 2 * same_token(tokens)), "sums to 2"),
        (clamped_to(lambda tokens: torch.full((8, 8), 1 / 8)), "later position 1"),
        (clamped_to(lambda tokens: same_token(tokens * (tokens.shape[1] == 8))), "later tokens"),
        (lambda: ml.Steer("0.*"), "a vector to add"),
        (lambda: ml.Steer("0.*", DEPENDENT), "holds 3 vectors"),
        (lambda: ml.Steer("0.*", VECTOR / 0), "finite"),
        (lambda: ml.Steer("0.*", VECTOR[:4]).apply(MODEL), "d_model is 8"),
        (lambda: ml.Steer("*.0", VECTOR).apply(MODEL), "one layer"),
        (lambda: ml.Steer("mlp0.1", VECTOR).apply(MODEL), "names neurons"),
        (lambda: ml.Knockout("mlp0.4:7").apply(MODEL), "6 neurons"),
        (lambda: ml.Knockout("mlp0.4:4").apply(MODEL), "empty"),
        (lambda: ml.Knockout("all but mlp0.1").apply(MODEL), "names neurons"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ml.MixlensError, match=message):
        call()
