"""Knockouts against plain TransformerLens hooks, and the faults that such tools are known for."""

import copy
import json
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens.interp.axes import ceased_at, lasting_from
from mixlens.models.forward.stock import is_stock
from tests.tiny_families import next_tokens

TOKENS = torch.randint(6, (12, 9), generator=torch.Generator().manual_seed(0))
RAGGED = [row[: 3 + index % 7].tolist() for index, row in enumerate(TOKENS)]
PAD = 6


@torch.no_grad()
def by_hand(model, tokens, hooks=()):
    logits = model.run_with_hooks(tokens, fwd_hooks=list(hooks))
    return F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).item()


def head_hook(layer, head, kind="zero", at=slice(None)):
    def edit(z, hook):
        z[:, at, head] = 0 if kind == "zero" else z[:, at, head].mean(dim=0)

    return f"blocks.{layer}.attn.hook_z", edit


def effects_by_hand(model, kind="zero", at=slice(None)):
    after = [
        [by_hand(model, TOKENS, [head_hook(i, j, kind, at)]) for j in range(model.cfg.n_heads)]
        for i in range(model.cfg.n_layers)
    ]
    return np.array(after) - by_hand(model, TOKENS)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("kind", ["zero", "mean"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"positional_embedding_type": "rotary", "attn_only": True},
        {"n_heads": 4, "n_key_value_heads": 2},
        {"attention_dir": "bidirectional"},
        {"positional_embedding_type": "shortformer"},
        {"parallel_attn_mlp": True},
        {"use_attn_result": True, "use_split_qkv_input": True},
    ],
    ids=str,
)
def test_equals_plain_hooks(random_model, fields, kind):
    model = random_model(**fields)
    result = ml.knockout(model, TOKENS, ablation=kind, labels=next_tokens(TOKENS.tolist()))
    assert result["effect"].dims == ("layer", "head")
    assert_close(result["effect"], effects_by_hand(model, kind))
    assert_close(result["baseline"], by_hand(model, TOKENS))
    assert_close(result["effect_by_prompt"].mean("prompt"), result["effect"])
    assert (result["effect_low"] <= result["effect"]).all()


def test_at_limits_where_it_acts(random_model):
    model = random_model()
    found = ml.knockout(model, TOKENS, ablation="mean", at=slice(2, 5))["effect"]
    assert_close(found, effects_by_hand(model, "mean", slice(2, 5)))
    last = ml.knockout(model, RAGGED, ablation="zero", at=-1, metric="kl", positions=slice(-1))
    assert_close(last["effect"], 0)


def test_sets_families_and_interaction(random_model):
    model = random_model()
    parts = ["indices", "all-but-one", "pairs", "mlps", [(0, 0), "mlp1"]]
    result = ml.ablate(model, TOKENS, parts, ablation="zero")
    no_mlp = "blocks.1.hook_mlp_out", lambda x, hook: 0 * x
    expected = {
        "*.1": [head_hook(0, 1), head_hook(1, 1)],
        "all but 1.0": [head_hook(0, 0), head_hook(0, 1), head_hook(1, 1)],
        "0.0 1.1": [head_hook(0, 0), head_hook(1, 1)],
        "mlp1": [no_mlp],
        "0.0 mlp1": [head_hook(0, 0), no_mlp],
    }
    for name, hooks in expected.items():
        effect = by_hand(model, TOKENS, hooks) - by_hand(model, TOKENS)
        assert_close(result["effect"].sel(part=name), effect)
    pair, singles = result.sel(part="0.0 1.1"), effects_by_hand(model)
    assert_close(pair["interaction"], pair["effect"] - singles[0, 0] - singles[1, 1])


def test_metrics(random_model):
    model = random_model()
    intact = model(TOKENS).detach()
    edited = model.run_with_hooks(TOKENS, fwd_hooks=[head_hook(0, 1)]).detach()

    def change(function):
        return function(edited).float().mean() - function(intact).float().mean()

    def effect(metric, **options):
        return ml.ablate(model, TOKENS, "0.1", ablation="zero", metric=metric, **options)["effect"]

    p = intact.log_softmax(-1)
    assert_close(effect("kl"), change(lambda x: (p.exp() * (p - x.log_softmax(-1))).sum(-1)))
    assert_close(effect("accuracy"), change(lambda x: x[:, :-1].argmax(-1) == TOKENS[:, 1:]))
    assert_close(effect("logit_diff", answers=[2, 5]), change(lambda x: x[:, -1, 2] - x[:, -1, 5]))
    assert_close(effect(lambda x, _: x[:, 0]), change(lambda x: x[:, :-1, 0]))


def test_kl_to_the_truth_is_that_of_the_applied_knockout(random_model):
    model, task = random_model(d_vocab=4), ml.MarkovMixture(3, length=9)
    batch = task.sample(20)
    result = ml.ablate(model, batch, "1.0", ablation="noise", metric="kl_truth", draws=2)
    knockouts = [ml.Knockout("1.0", ablation="noise", draw=draw) for draw in range(2)]
    draws = [ml.kl(each.apply(model), batch)["kl"] for each in knockouts]
    assert_close(result["baseline"] + result["effect"], np.mean(draws))
    assert draws[0] != draws[1]


def test_noise_is_standard_normal_and_donors_are_other_sequences(random_model):
    model, seen = random_model(), []
    model.blocks[0].hook_attn_out.add_hook(lambda x, hook: seen.append(x.detach()))
    attn = model.blocks[0].attn
    ml.Knockout("0.*", ablation="noise").apply(model)(TOKENS.repeat(20, 1))
    z = (torch.cat(seen) - attn.b_O) @ torch.linalg.pinv(attn.W_O.flatten(0, 1))
    assert (abs(z.mean()) < 0.03, abs(z.std() - 1) < 0.03) == (True, True)
    model(TOKENS)
    own = seen[-1]
    ml.Knockout("0.*", ablation="resample").apply(model, TOKENS)(TOKENS)
    donors = (seen[-1][:, None] - own).abs().amax(dim=(2, 3)).min(dim=1)
    assert donors.values.max() < 1e-5
    assert (donors.indices != torch.arange(len(TOKENS))).all()


@pytest.mark.parametrize("kind", ["component", "shuffled"])
def test_counterfactual_donors_are_paired_by_row(random_model, kind):
    model, task = random_model(d_vocab=4), ml.MarkovMixture(3, length=9)
    batch = task.sample(10)
    others = ml.counterfactuals(task, batch, kind).tokens
    z = model.run_with_cache(others)[1]["z", 1]
    expected = model.run_with_hooks(
        batch.tokens, fwd_hooks=[("blocks.1.attn.hook_z", lambda _, hook: z)]
    )
    found = ml.Knockout("1.*", ablation="counterfactual").apply(model, others)(batch.tokens)
    assert_close(found, expected.detach())
    assert not torch.equal(others, batch.tokens)
    if kind == "shuffled":
        assert torch.equal(others.sort().values, batch.tokens.sort().values)


@given(ablation=st.sampled_from(["noise", "mean", "resample"]), size=st.integers(1, 9))
def test_batching_changes_nothing(random_model, ablation, size):
    model = random_model()
    whole, cut = (ml.knockout(model, RAGGED, ablation=ablation, batch_size=n) for n in (99, size))
    assert_close(cut["effect_by_prompt"], whole["effect_by_prompt"])


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_in_no_mean_and_no_loss(random_model, direction, side):
    model = random_model(attention_dir=direction)
    pads = [[PAD] * (9 - len(row)) for row in RAGGED]
    padded = [p + row if side == "left" else row + p for row, p in zip(RAGGED, pads, strict=True)]
    labels = torch.tensor(next_tokens(padded))
    labels = None if direction == "causal" else labels.where(labels != PAD, -100)
    result = ml.ablate(model, torch.tensor(padded), "0.1", labels=labels, pad_token=PAD)
    zs = [model.run_with_cache(torch.tensor([row]))[1]["z", 0][0, :, 1] for row in RAGGED]
    # There are under 16 prompts, so one that has ended counts with its last position.
    means = torch.stack(
        [torch.stack([z[min(t, len(z) - 1)] for z in zs]).mean(0) for t in range(9)]
    )

    def edit(z, hook):
        z[0, :, 1] = means[: z.shape[1]]

    prompts, hooks = [torch.tensor([row]) for row in RAGGED], [("blocks.0.attn.hook_z", edit)]
    expected = [by_hand(model, row, hooks) - by_hand(model, row) for row in prompts]
    assert_close(result["effect_by_prompt"][0], expected)


def test_classifier_labels(random_model):
    model, labels = random_model(attention_dir="bidirectional", d_vocab_out=2), TOKENS[:, 3] % 2
    result = ml.knockout(model, TOKENS, labels=labels, positions=0, ablation="zero")
    assert_close(result["baseline"], F.cross_entropy(model(TOKENS)[:, 0], labels).item())
    grid = torch.full_like(TOKENS, -100).index_copy(1, torch.tensor([0]), labels[:, None])
    assert_close(
        ml.knockout(model, TOKENS, labels=grid, ablation="zero")["effect"], result["effect"]
    )
    with pytest.raises(ml.MixlensError, match="which one position"):
        ml.knockout(model, TOKENS, labels=labels)
    with pytest.raises(ml.MixlensError, match="labels"):
        ml.knockout(model, TOKENS)


def test_a_users_hook_is_honoured_and_stays(random_model):
    model = random_model()
    plain = by_hand(model, TOKENS)
    model.add_perma_hook("blocks.0.hook_resid_mid", lambda x, hook: x.tanh())
    result = ml.knockout(model, TOKENS, ablation="mean")
    assert_close(result["effect"], effects_by_hand(model, "mean"))
    assert_close(result["baseline"], by_hand(model, TOKENS))
    assert by_hand(model, TOKENS) != plain


@pytest.mark.parametrize("fields", [{}, {"gated_mlp": True}], ids=["fused", "hooked"])
def test_a_failing_metric_leaves_everything_as_it_was(random_model, fields):
    model, calls = random_model(**fields).train(), []
    weights, config = copy.deepcopy((model.state_dict(), model.cfg.to_dict()))
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()

    def metric(logits, targets):
        calls.append(logits.zero_())
        if len(calls) == 3:
            raise KeyError("mine")
        return logits[:, 0]

    with pytest.raises(KeyError, match="mine"):
        ml.ablate(model, TOKENS, metric=metric)
    assert is_stock(model)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.cfg.to_dict() == config
    assert torch.equal(torch.get_rng_state(), states[0])
    assert ((np.random.get_state()[1] == states[1]).all(), random.getstate()) == (True, states[2])


def test_knockouts_are_values_and_compose(random_model):
    model = random_model()
    first = ml.Knockout([(0, 1)], ablation="zero", at=[1, 2])
    assert {first} == {ml.Knockout("0.1", ablation="zero", at=np.array([1, 2]))}
    assert "0.1" in repr(first.apply(model))
    both = ml.Knockout("0.0", ablation="zero").apply(first.apply(model))
    hooks = [head_hook(0, 1, at=slice(1, 3)), head_hook(0, 0)]
    assert_close(ml.loss(both, TOKENS)["loss"], by_hand(model, TOKENS, hooks))
    with pytest.warns(ml.MixlensWarning, match="only 2 of the 8 sequences"):
        ml.Knockout("0.0", ablation="mean").apply(model, TOKENS[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [[0, -1, 2]]}, "token -1"),
        ({"data": [[0, 7, 2]]}, "token 7 is outside the model's vocabulary of 7"),
        ({"data": [[0, 1.5]]}, "1.5"),
        ({"data": [[0] * 41]}, "41 tokens.*n_ctx is 40"),
        ({"data": []}, "no tokens"),
        ({"data": ["some text"]}, "no tokenizer"),
        ({"parts": "2.0"}, "no 2.0: the model has 2 layers"),
        ({"parts": [(0, 5)]}, "no 0.5: the model has 2 heads"),
        ({"parts": [1.1]}, "as text"),
        ({"ablation": "means"}, "did you mean mean"),
        ({"metric": "kl_truth"}, "no known truth"),
        ({"metric": "logit_diff"}, "answers"),
        ({"metric": "logit_diff", "answers": [1, 9]}, "answer 9"),
        ({"metric": lambda logits, targets: logits.mean()}, "one number for each"),
        ({"at": 30}, "at has 30"),
        ({"ablation": "mean", "reference": TOKENS[:, :4]}, "longer sequences"),
        ({"ablation": "counterfactual", "reference": TOKENS[:5]}, "5 counterfactuals for 12"),
    ],
)
def test_bad_input_is_named(random_model, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.ablate(random_model(), **{"data": TOKENS} | options)


def test_series_says_when_a_head_became_necessary_and_keeps_no_model(random_model, tmp_path):
    alive = weakref.WeakSet()

    def loader(path):
        model = random_model()
        model.blocks[0].attn.W_O.data[1] *= 10 * (int(path.stem) >= 20)
        alive.add(model.blocks[0].attn.W_O)
        return model

    for step in (0, 10, 20, 30):
        (tmp_path / f"{step}.pt").write_bytes(b"read by the loader")
    series = ml.open_series(tmp_path, loader=loader)
    result = ml.knockout(series, TOKENS, metric="kl", ablation="zero")
    assert result["effect"].dims == ("step", "layer", "head")
    assert result["necessary_from"][0, 1] == 20
    assert len(alive) <= 1
    assert len(ml.plots.effects_over_training(result).get_legend().get_texts()) == 4
    image = ml.plots.head_map(result).images[0].get_array()
    assert_close(image, result["effect"][-1])
    assert len(ml.plots.effects(result).patches) == 4


def test_timeline_passes_over_unknown_checkpoints():
    steps = {"step": [0, 1, 2, 3, 4]}
    flag = xr.DataArray([[1, 0, 1, 0, 1], [1, 1, 0, 0, 0]], steps, ("part", "step")).astype(bool)
    known = flag["step"] != 3
    np.testing.assert_equal(lasting_from(flag, known).values, [2, np.nan])
    np.testing.assert_equal(ceased_at(flag, known).values, [np.nan, 2])


@pytest.mark.parametrize(("ablation", "key"), [("zero", "zero"), ("mean", "mean_per_position")])
def test_command_gives_the_published_numbers(cli, real, ablation, key):
    folder = real / "arena-sum"
    files = ["--config", folder / "config.json", "--tokens", folder / "tokens.npy"]
    flags = ["--positions", "9:13", "--ablation", ablation, "--json"]
    rows = cli("knockout", folder / "sum_model.pt", *files, *flags).json()
    expected = json.loads((folder / "expected.json").read_text())
    found = {f"{row['layer']}.{row['head']}": row["effect"] for row in rows}
    assert found == pytest.approx(expected[f"loss_increase_{key}"], abs=5e-4)
    assert rows[0]["baseline"] == pytest.approx(expected["loss"], abs=5e-4)


@pytest.mark.parametrize("config", ["config.json", "train_config.json"])
@pytest.mark.slow
def test_command_on_a_foreign_series(cli, real, config, tmp_path):
    folder = real / "mess3-series"
    files = ["--config", folder / config, "--tokens", folder / "tokens.npy", "--out", tmp_path]
    rows = cli("knockout", folder, *files, "--ablation", "zero", "--json").json()
    expected = json.loads((folder / "expected.json").read_text())
    losses = {int(name[:-3]): v["loss"] for name, v in expected.items() if name.endswith(".pt")}
    found = {row["step"]: row["baseline"] for row in rows}
    assert list(found) == sorted(losses)
    assert found == pytest.approx(losses, abs=5e-4)
    assert (tmp_path / "figures/knockout_over_training.png").is_file()


def test_command_on_our_own_study_needs_no_flags(cli, tiny_study):
    flags = ["--parts", "mlps", "--n-sequences", 9, "--top-prompts", 2, "--json"]
    rows = cli("knockout", tiny_study.out, *flags).json()
    assert len(rows) == 2 * 2 * 2 * len(tiny_study.sweep.series(n_chains=8))
    assert abs(rows[0]["effect_by_prompt"]) >= abs(rows[1]["effect_by_prompt"])


def test_one_index_for_each_prompt(random_model):
    model, ends = random_model(), 2 + torch.arange(12) % 5
    forms = ends[:, None].tolist(), ends[:, None]
    xr.testing.assert_equal(*(ml.knockout(model, TOKENS, at=x, positions=x) for x in forms))
    with pytest.raises(ml.MixlensError, match="as many entries as there are prompts"):
        ml.knockout(model, TOKENS[:3], positions=ends[:3])


def test_labels_follow_a_tokenizers_padding(random_model, tmp_path):
    model, mask = random_model(), torch.arange(9) >= torch.arange(12)[:, None] % 4
    labels = (TOKENS + 1).where(mask, -100)
    torch.save({"input_ids": TOKENS, "attention_mask": mask, "labels": labels}, tmp_path / "a.pt")
    tokens, read = (ml.read_tokens(tmp_path / "a.pt", kind=kind) for kind in ("tokens", "labels"))
    logits = torch.cat([model(row[real][None])[0] for row, real in zip(TOKENS, mask, strict=True)])
    assert_close(
        ml.loss(model, tokens, labels=read)["loss"], F.cross_entropy(logits, labels[mask]).item()
    )
    with pytest.raises(ml.MixlensError, match="8 tokens and 9 labels"):
        ml.loss(model, tokens, labels=labels)


def test_a_tasks_own_means_cover_its_longest_sequences(random_model):
    model, task = random_model(d_vocab=5, n_ctx=257), ml.CoinMixture()
    longest, short = task.prompts(2, 256), task.sample(10, seed=1)
    assert short.mask.sum(dim=1).max() < 257
    with pytest.warns(ml.MixlensWarning, match="late positions"):
        without = ml.Knockout("0.1", ablation="mean").apply(model, short)
    assert without(longest.tokens).isfinite().all()
    labels = short.targets.where(short.targets > 2, -100)
    assert_close(ml.loss(model, short, labels=labels)["loss"], ml.loss(model, short)["loss"])
