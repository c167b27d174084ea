import json
import re
import runpy
import subprocess
import sys

import huggingface_hub
import pytest

import mixlens as ml
from tests.planning import plan_study


@pytest.mark.slow
def test_own_task_is_checked_and_imported_only_when_named(cli, root, tmp_path):
    file = root / "examples/own_task.toml"
    assert len(file.with_suffix(".py").read_text().splitlines()) < 60
    assert "did you mean task.n_walks" in cli("study", file, "--set", "task.n_walk=3").err
    small = {"steps": 2, "sweep.n_walks": [3], "analyses": {"context": {"n_sequences": 8}}}
    done = ml.run_study(file, tmp_path / "out", overrides=small, jobs=1, progress=False)
    assert done.sweep.series().task is None
    assert "give this file by name" in cli("study", tmp_path / "out").err
    (tmp_path / "task.toml").write_text('kind = "own_task:Ring"\nn_walks = 3')
    assert (
        "walk 2"
        in cli("specialization", tmp_path / "out", "--task", tmp_path / "task.toml", "--json").out
    )
    (tmp_path / "sweep.toml").write_text('[[run]]\npath = "out/runs/n_walks=3"\ntask = "task.toml"')
    assert "names code to import" in cli("decompose", tmp_path / "sweep.toml").err
    (tmp_path / "liar.py").write_text(
        "from own_task import Ring\nclass Liar(Ring):\n"
        "    bayes = property(lambda self: self.tempered(0.05))\n"
    )
    (tmp_path / "liar.toml").write_text('[task]\nkind = "liar:Liar"\nn_walks = 30')
    assert "sampler disagrees with bayes" in cli("study", tmp_path / "liar.toml", "--dry-run").err


@pytest.mark.slow
def test_own_task_gets_a_phase_diagram_and_a_knockout_study(root, tmp_path):
    words = "-m", "mixlens", "study", root / "examples/own_task.toml", "--jobs", "2"
    subprocess.run(
        [sys.executable, *words, "--set", "sweep.n_walks=2,32"], cwd=tmp_path, check=True
    )
    out = tmp_path / "out/own_task"
    fit = ml.load_result(out / "results/decomposition.nc").sel(space="probability").isel(step=-1)
    assert fit["leader"].sel(n_walks=2) == "bayes"
    assert fit["weight"].sel(mechanism="counting").diff("n_walks").item() > 0.1
    assert {"phase_diagram", "knockout"} <= {file.stem for file in out.glob("figures/*.png")}


@pytest.mark.slow
def test_foreign_checkpoint(root, real, tmp_path):
    folder = real / "arena-sum"
    words = folder / "sum_model.pt", folder / "tokens.npy", tmp_path, "9:13"
    subprocess.run([sys.executable, root / "examples/foreign_checkpoint.py", *words], check=True)
    expected = json.loads((folder / "expected.json").read_text())["loss_increase_mean_per_position"]
    found = ml.load_result(tmp_path / "knockout.nc")["effect"].values.ravel()
    assert found.tolist() == pytest.approx(list(expected.values()), abs=1e-3)


@pytest.mark.slow
def test_carry_circuit(root, real, tmp_path):
    script = root / "examples/carry_circuit.py"
    assert len(script.read_text().splitlines()) < 30
    words = sys.executable, script, real / "arena-sum", tmp_path
    printed = subprocess.run(words, check=True, capture_output=True, text=True).stdout
    accuracy = dict(re.findall(r"(with|without) 0.0@11: accuracy ([\d.]+)", printed))
    assert float(accuracy["with"]) > 0.95
    # Nearly half of all sums carry into the tens, which are one digit of four.
    assert float(accuracy["with"]) - float(accuracy["without"]) == pytest.approx(0.45 / 4, abs=0.03)
    assert (tmp_path / "carry.png").is_file()


@pytest.mark.slow
def test_markov_chains_as_text(root, tmp_path):
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        pytest.skip("distilgpt2 can't be downloaded here")
    runpy.run_path(root / "examples/markov_as_text.py")["main"](tmp_path)
    intact, without = (ml.load_result(tmp_path / f"{n}.nc") for n in ("identified", "induction"))
    assert ml.provenance(intact)["source"]["predictor"] == "GPT2LMHeadModel"
    assert intact["weight"].idxmax().item() == "BICL"
    assert without["weight"].sel(mechanism="BICL") < intact["weight"].sel(mechanism="BICL")
    assert (tmp_path / "markov_as_text.png").is_file()


@pytest.mark.slow
def test_a_subjects_number_is_carried_on_other_nouns(root, tmp_path):
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        pytest.skip("distilgpt2 can't be downloaded here")
    runpy.run_path(root / "examples/subject_number.py")["main"](tmp_path)
    found, tested = (ml.load_result(tmp_path / f"{name}.nc") for name in ("found", "tested"))
    assert (found["basis"].shape, tested["verdict"]) == ((768, 1), "supported")


def test_which_chain_names_steps_that_the_demo_saves(root):
    study = plan_study(root / "examples/which_chain.toml", {"sweep.n_chains": [4]})
    assert (len(study.runs), list(study.analyses)) == (3, ["interchange"])


@pytest.mark.slow
def test_tutorial_runs_and_its_progress_bars_render(root, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(root / "examples/tutorial.ipynb", as_version=4)
    bars = []

    class Watching(nbclient.NotebookClient):
        """A bar is cleared when its work ends, so it is seen only while the cell runs."""

        def process_message(self, message, *rest):
            bars.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *rest)

    Watching(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    assert any(re.search(r'<progress value="\d+" max="2000">.*training \d+/2000', x) for x in bars)
    assert sum("image/png" in data for data in shown) == 4
    # Two cells warn of poor fits, as the text says. Nothing else may reach stderr.
    errors = [output.text for output in outputs if output.get("name") == "stderr"]
    assert "".join(errors).count("poor fit") == 2
    assert re.sub(r".*: MixlensWarning: .*\n  .*\n", "", "".join(errors)) == ""


@pytest.mark.slow
def test_classification_is_in_weights_unless_labels_change_in_training(root, tmp_path):
    subprocess.run([sys.executable, root / "examples/classification.py", tmp_path], check=True)
    for relabelled, mechanism in ((0, "in-weights"), (0.25, "in-context")):
        last = ml.load_result(tmp_path / f"relabelled={relabelled}.nc").isel(step=-1)
        assert last["leader"] == mechanism
        assert last["explained"]
