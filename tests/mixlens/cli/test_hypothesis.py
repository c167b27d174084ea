"""Hypotheses over training and across seeds, from Python and from the command line."""

import runpy

import numpy as np
import pytest

import mixlens as ml
from mixlens.catalogue.hypotheses import named_hypotheses, read_hypotheses
from mixlens.interp import circuits as c
from mixlens.models.lens import parameters_of
from mixlens.models.loading.stored import save_checkpoint
from mixlens.tasks.storage import save_task

TASK = ml.MarkovMixture(64, length=48)
FILE = """
keep = "mlps"
n_sequences = 60
circuit = {role = ["previous_token", "induction"], threshold = 0.25}

[[hypothesis]]
kind = "implements"
mechanism = "BICL"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three seeds that count bigrams at steps 20 and 30 only, each with other heads."""
    folder = tmp_path_factory.mktemp("planted")
    save_task(TASK, folder / "task.json")
    for seed in range(3):
        for step in (10, 20, 30, 40):
            model = c.induction_model(length=48, inert=2, seed=seed + step)
            model.blocks[0].attn.W_Q.data[0] *= step in (20, 30)
            model.blocks[1].attn.W_Q.data[0] *= step in (20, 30)
            tensors = {
                name: value.detach().roll(seed, 0)
                if ".attn." in name and "b_O" not in name
                else value.detach()
                for name, value in parameters_of(model).items()
            }
            names = "n_layers d_model n_heads d_head d_mlp n_ctx d_vocab act_fn"
            names += " normalization_type use_attn_scale"
            fields = {name: getattr(model.cfg, name) for name in names.split()}
            save_checkpoint(
                folder / f"runs/seed={seed}/step_{step}.safetensors", tensors, fields, step, ""
            )
    (folder / "claim.toml").write_text(FILE)
    return folder


@pytest.mark.slow
def test_a_role_is_followed_over_training_and_across_seeds(folder, tmp_path):
    stated = read_hypotheses(folder / "claim.toml")
    claim = named_hypotheses(stated["hypothesis"], stated.get("circuit"))["implements"]
    sweep = ml.open_sweep(folder / "runs", task=TASK)
    found = ml.check(claim, sweep, keep="mlps", n_sequences=60)
    assert found["became_true"].values.tolist() == [20] * 3
    assert found["ceased"].values.tolist() == [40] * 3
    assert found["circuit"].sel(step=20).values.tolist() == ["0.0 1.0", "0.1 1.1", "0.2 1.2"]
    pooled = c.across_seeds(found)
    assert pooled["verdict"].values.tolist() == ["refuted", "supported", "supported", "refuted"]
    assert c.across_seeds(found.isel(seed=[0]))["verdict"].values.tolist() == ["inconclusive"] * 4

    # The seed is the unit: the same verdicts, with effects that scatter, no longer carry over.
    found["value"].loc[{"criterion": "drop in weight", "step": 20}] = [0.55, 0.75, 0.95]
    assert c.across_seeds(found)["verdict"].sel(step=20) == "inconclusive"
    ml.save_result(found, tmp_path / "found.nc")
    assert ml.load_result(tmp_path / "found.nc")["verdict"].equals(found["verdict"])

    # More checkpoints are more tests, so each interval is wider.
    one = ml.check(claim, sweep.series(seed=0).load(20), TASK, keep="mlps", n_sequences=60)
    assert found["effect_low"].sel(seed=0, step=20) < one["effect_low"] < one["effect"]


@pytest.mark.parametrize(
    ("step", "flags", "status", "verdict"),
    [
        (20, [], 0, "supported"),
        (40, [], 1, "refuted"),
        (20, ["--n-sequences", 5], 3, "inconclusive"),
    ],
)
def test_the_exit_status_is_the_verdict(cli, folder, step, flags, status, verdict):
    path, task = folder / f"runs/seed=1/step_{step}.safetensors", folder / "task.json"
    ran = cli("hypothesis", path, folder / "claim.toml", "--task", task, "--json", *flags)
    assert (ran.status, [row["verdict"] for row in ran.json()]) == (status, [verdict])


@pytest.mark.slow
def test_a_sweep_is_judged_at_its_last_checkpoints(cli, folder, tmp_path):
    flags = (
        "--task",
        folder / "task.json",
        "--out",
        tmp_path,
        "--n-sequences",
        24,
        "--checkpoints",
        2,
    )
    ran = cli("hypothesis", folder / "runs", folder / "claim.toml", *flags)
    assert ran.status == 1
    assert "Across seeds" in ran.out
    assert ml.load_result(tmp_path / "results/hypothesis.nc")["verdict"].shape == (3, 2, 1)
    assert len(list(tmp_path.glob("figures/*.png"))) == 2


def test_own_prompts_and_counterfactuals(cli, folder, tmp_path):
    text = (
        'ablation = "counterfactual"\n[[hypothesis]]\nkind = "faithful"\ncircuit = "0.0 1.0 mlp1"'
    )
    (tmp_path / "claim.toml").write_text(text)
    np.save(tmp_path / "prompts.npy", TASK.sample(24).tokens)
    arguments = "hypothesis", folder / "runs/seed=0/step_20.safetensors", tmp_path / "claim.toml"
    flags = "--tokens", tmp_path / "prompts.npy", "--reference", tmp_path / "others.npy"
    for length, status in ((48, 0), (40, 2)):
        np.save(tmp_path / "others.npy", TASK.sample(24, seed=1).tokens[:, :length])
        ran = cli(*arguments, *flags)
        assert ran.status == status
    assert "prompt 0 has 48 tokens and its counterfactual has 40" in ran.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "states no hypothesis"),
        (FILE.replace("implements", "implement"), "did you mean implements"),
        (FILE.replace('mechanism = "BICL"', ""), "mechanism is missing"),
        (FILE.replace("keep", "kept"), "kept is not a setting"),
        (FILE + "dorp = 0.3", "did you mean drop"),
        (FILE + 'kl = "small"', "kl must be a number"),
        (FILE + "circuit = 0.1", "in quotes"),
        (FILE + 'circuit = "0.7"', "3 heads"),
        (FILE + 'circuit = {discover = "neurons"}', "heads, edges"),
        (FILE + "circuit = {role = 3}", "needs patterns"),
    ],
)
def test_a_bad_file_gets_one_line(cli, folder, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    ran = cli(
        "hypothesis", folder / "runs/seed=0", tmp_path / "bad.toml", "--task", folder / "task.json"
    )
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err.splitlines()[-1]


@pytest.mark.slow
def test_the_in_context_example(cli, root, tmp_path):
    overrides = {"sweep.n_chains": [32, 512], "sweep.seed": [0], "analyses": {}}
    ml.run_study("markov", tmp_path / "study", overrides=overrides, jobs=1, progress=False)
    runpy.run_path(root / "examples/in_context_circuit.py")["main"](tmp_path / "study", tmp_path)
    found = ml.load_result(tmp_path / "over_training.nc").sel(seed=0)
    large, transient = found.sel(n_chains=512), found.sel(n_chains=32)
    assert large["verdict"].values[[0, -1]].tolist() == ["refuted", "supported"]
    assert transient["became_true"] < transient["ceased"]
    assert (tmp_path / "in_context_circuit.png").exists()
    claims = root / "examples/in_context_circuit.toml"
    for n, status in ((512, 0), (32, 1)):
        run = tmp_path / f"study/runs/n_chains={n},seed=0"
        assert cli("hypothesis", run, claims, "--checkpoints", 1).status == status


@pytest.mark.slow
def test_the_gpt2_example(root, tmp_path):
    from huggingface_hub import snapshot_download

    try:
        path = snapshot_download(
            "openai-community/gpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except OSError:
        pytest.skip("GPT-2 can't be downloaded here")
    example = runpy.run_path(root / "examples/gpt2_ioi.py")
    example["main"](tmp_path, path)
    direct, patched, paths, tested = (
        ml.load_result(tmp_path / f"{name}.nc") for name in ("direct", "patched", "paths", "tested")
    )
    by_logit = example["ranked"](direct["attribution"]).index
    assert set(by_logit[:3]) == {"9.9", "9.6", "10.0"}
    assert set(by_logit[-2:]) == {"10.7", "11.10"}
    assert {"8.6", "8.10", "7.9", "5.5"} <= set(example["ranked"](patched["share"]).index[:8])
    assert {"8.6", "8.10", "7.9"} <= set(paths["share"].to_series().nlargest(4).index)
    # The counterfactuals favour the wrong name, so the empty circuit is worse than chance by design.
    necessity = tested.sel(hypothesis="necessity")
    assert necessity["effect_low"] > 0.5
    verdicts = tested["verdict"].to_series().to_dict()
    assert verdicts == {"faithful": "supported", "necessity": "supported", "equivalence": "refuted"}
