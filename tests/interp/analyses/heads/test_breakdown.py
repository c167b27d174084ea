"""Knockout effects by position and by group."""

import io

import numpy as np
import pytest
import torch

import mixlens as ml

TOKENS = torch.randint(7, (40, 6), generator=torch.Generator().manual_seed(0))
GROUPS = np.array(["$x$", "007"] * 20)


@torch.no_grad()
def changes(model, at):
    """The change in each token's loss when head 0.1 gets its mean at some positions."""

    def mean(z, hook):
        z[:, at, 1] = z[:, at, 1].mean(dim=0)

    options = {"return_type": "loss", "loss_per_token": True}
    after = model.run_with_hooks(TOKENS, fwd_hooks=[("blocks.0.attn.hook_z", mean)], **options)
    return (after - model(TOKENS, **options)).numpy()


def test_effects_match_plain_hooks(random_model):
    model = random_model()
    options = {"ablation": "mean", "by_position": "both", "groups": GROUPS, "batch_size": 7}
    result = ml.knockout(model, TOKENS, **options)
    whole, singly = changes(model, slice(None)), [changes(model, at) for at in range(6)]
    for name in ("$x$", "007"):
        own, rows = result.sel({"layer": 0, "head": 1, "group": name}), name == GROUPS
        assert own["effect_by_group"] == pytest.approx(whole[rows].mean(), abs=1e-5)
        np.testing.assert_allclose(own["effect_by_position"], whole[rows].mean(axis=0), atol=1e-5)
        expected = [each[rows].mean() for each in singly]
        np.testing.assert_allclose(own["effect_by_ablated_position"], expected, atol=1e-5)
    for ax in (
        ml.plots.effects_by_position(result.sel(group="$x$")),
        bars := ml.plots.effects_by_group(result),
    ):
        ax.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in bars.get_legend().get_texts()] == [r"\$x\$", "007"]


def test_intervals_are_those_of_a_knockout_scored_there(random_model):
    # Those include the error of means, which their own tests check.
    model, options = random_model(), {"ablation": "mean", "parts": ["0.1", "1.0@2:4"]}
    options["groups"] = ["all"] * 40  # without groups, a slight knockout gets a bound instead
    split = ml.ablate(model, TOKENS, by_position="scored", **options)
    alone = ml.ablate(model, TOKENS, positions=3, **options)
    for end in ("", "_low", "_high"):
        at_three = split[f"effect_by_position{end}"].sel(position=3, group="all")
        np.testing.assert_allclose(at_three, alone[f"effect{end}"], atol=1e-5)
        np.testing.assert_allclose(split[f"effect_by_group{end}"][:, 0], split[f"effect{end}"])


def test_ragged_prompts_count_from_their_ends(random_model):
    model, prompts = random_model(), [row[: 3 + i].tolist() for i, row in enumerate(TOKENS[:4])]
    options = {"parts": "0.1", "ablation": "zero", "metric": "kl", "positions": "-2:", "at": "-3:"}
    together = ml.ablate(model, prompts, by_position="both", groups=[0, 0, 0, 1], **options)
    each = [ml.ablate(model, [prompt], by_position="both", **options) for prompt in prompts[:3]]
    assert together["position"].values.tolist() == [-2, -1]
    assert "group '0', group '1'" in together["warnings"].item()
    for name in ("effect_by_position", "effect_by_ablated_position"):
        expected = sum(result[name] for result in each) / 3
        np.testing.assert_allclose(together[name].sel(group="0"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("groups", "message"),
    [(["a"] * 3, "3 labels for 40"), ([np.nan] * 40, "entry 0"), ("carry", "a label for each")],
)
def test_bad_groups_are_named(random_model, groups, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.knockout(random_model(), TOKENS, groups=groups)


def test_a_column_of_groups_stays_text(tmp_path):
    (file := tmp_path / "prompts.csv").write_text('tokens,kind\n"[1, 2]",007\n"[2, 1]",1.0\n')
    assert ml.read_tokens(file, kind="groups", column="kind") == ["007", "1.0"]
    with pytest.raises(ml.MixlensError, match="groups=NAME"):
        ml.read_tokens(file, kind="groups")
