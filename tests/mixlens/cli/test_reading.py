"""Commands read tables of prompts, and say how."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import mixlens as ml

CLEAN, OTHER = [[1, 2, 0, 1], [2, 2, 1]], [[2, 2, 0, 0], [0, 1, 1]]
MODEL = "hf://distilbert/distilgpt2"


@pytest.fixture
def run(tiny_study):
    series = tiny_study.sweep.series(n_chains=8)
    return series.load(), sorted(series.path.glob("step_*.safetensors"))[-1]


@pytest.fixture
def table(tmp_path):
    columns = {"clean": CLEAN, "flipped": OTHER, "incorrect_idx": [0, 1], "correct_idx": [2, 0]}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv")
    return tmp_path / "a.csv"


def effects(ran):
    assert ran.status == 0, ran.err
    return [row["effect"] for row in ran.json()]


def test_one_file_serves_three_flags(cli, run, table):
    model, path = run
    files = ["--tokens", table, "--reference", table, "--answers", table]
    files += ["--column", "reference=flipped"]
    ran = cli("knockout", path, *files, "--ablation", "counterfactual", "--json")
    options = {"reference": OTHER, "answers": [[2, 0], [0, 1]], "metric": "logit_diff"}
    expected = ml.knockout(model, CLEAN, ablation="counterfactual", **options)["effect"]
    np.testing.assert_allclose(effects(ran), expected.values.ravel(), atol=1e-6)
    assert f"read 2 prompts of 3 to 4 tokens from the column clean of {table}\n" in ran.err
    assert "2 reference prompts of 3 to 4 tokens from the column flipped" in ran.err
    assert "first 2 against 0, from the columns correct_idx, incorrect_idx" in ran.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--counterfactuals", "FILE"], "its own counterfactual"),
        (["--counterfactuals", "FILE", "--column", "reference=clean"], "its own counterfactual"),
        (["--column", "fliped"], "did you mean flipped"),
        (["--column", "labels=y"], "give one with --labels"),
        (["--column", "lables=y"], "did you mean labels"),
    ],
)
def test_a_column_that_is_missing_is_named(cli, run, table, words, message):
    ran = cli("patch", run[1], "--tokens", table, *[table if w == "FILE" else w for w in words])
    assert (ran.status, message in ran.err.splitlines()[-1]) == (2, True), ran.err


def test_padding_is_reported_and_trust_reaches_the_file(cli, run, tmp_path, monkeypatch):
    batch = {"input_ids": [[1, 2, 0], [2, 1, 1]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}
    torch.save(batch, tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    assert "CVE-2026-24747" in cli("loss", run[1], "--tokens", tmp_path / "a.pt").err
    ran = cli("loss", run[1], "--tokens", tmp_path / "a.pt", "--trust")
    assert (ran.status, "without 1 position of padding" in ran.err) == (0, True), ran.err


def token_of(model, word):
    [token] = model.tokenizer.encode(word)
    return token


def last_logits(model, text):
    return model(**model.tokenizer(text, return_tensors="pt")).logits[0, -1]


@pytest.mark.slow
def test_auto_circuits_file_on_distilgpt2(cli, real):
    path = real / "prompt-tables/capital_cities.json"
    records = json.loads(path.read_text())["prompts"]
    clean, corrupt = ([record[key] for record in records] for key in ("clean", "corrupt"))
    answers = [record["answers"] + record["wrong_answers"] for record in records]
    read = [ml.read_tokens(path, kind=kind) for kind in ("tokens", "reference", "answers")]
    assert read == [clean, corrupt, answers]
    model = ml.load_checkpoint(MODEL)
    result = ml.circuits.patch(model, *read[:2], answers=read[2], parts="5.6")
    ids = torch.tensor([[token_of(model, word) for word in pair] for pair in answers])
    logits = torch.stack([last_logits(model, text) for text in clean]).detach().gather(1, ids)
    assert result["baseline"] == pytest.approx(float(-logits.diff().mean()), abs=1e-3)
    both = ["--tokens", path, "--answers", path, "--parts", "5.6", "--json"]
    patched = cli("patch", MODEL, *both, "--counterfactuals", path)
    knocked = cli("knockout", MODEL, *both, "--reference", path, "--ablation", "counterfactual")
    for ran in (patched, knocked):
        assert effects(ran) == pytest.approx(result["effect"].values.ravel(), abs=1e-4)


@pytest.mark.slow
def test_eap_igs_file_on_distilgpt2(cli, real):
    path = real / "prompt-tables/ioi_llama.csv"
    frame = pd.read_csv(path)
    read = [ml.read_tokens(path, kind=kind) for kind in ("tokens", "reference", "answers")]
    assert read == [
        frame[k].values.tolist() for k in ("clean", "corrupted", ["correct_idx", "incorrect_idx"])
    ]
    model = ml.load_checkpoint(MODEL)
    result = ml.circuits.patch(model, *read[:2], parts="5.6")
    both = ["--tokens", path, "--parts", "5.6", "--json"]
    patched = cli("patch", MODEL, *both, "--counterfactuals", path)
    paired = ["--reference", path, "--ablation", "counterfactual", "--metric", "kl"]
    for ran in (patched, cli("knockout", MODEL, *both, *paired)):
        assert effects(ran) == pytest.approx(result["effect"].values.ravel(), abs=1e-5)
    # The file's answers are ids of Llama 3.
    assert "another tokenizer" in cli("knockout", MODEL, *both, "--answers", path).err
    with pytest.raises(ml.MixlensError, match="outside"):
        ml.circuits.patch(model, *read[:2], answers=read[2], parts="5.6")


@pytest.mark.slow
def test_answers_in_words_serve_as_labels(cli, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('prompt,answer\n"Well, the sky is", blue\nThe cat sat on the, mat\n')
    ran = cli("loss", MODEL, "--tokens", path, "--labels", path, "--positions", "-1", "--json")
    model, pairs = ml.load_checkpoint(MODEL), pd.read_csv(path).values
    losses = [
        -last_logits(model, text).log_softmax(0)[token_of(model, w)].item() for text, w in pairs
    ]
    assert ran.json()[0]["loss"] == pytest.approx(np.mean(losses), abs=1e-3), ran.err
