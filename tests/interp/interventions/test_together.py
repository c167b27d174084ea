"""Interventions of training, values and analyses, where they meet."""

import copy
import shutil

import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp.inputs.text import language_of

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.errors.MixlensWarning")
CLAMP = "the clamp of 0.0 to previous_token"


@pytest.fixture
def run(root):
    """Its head 0.0 is clamped at steps 0 and 3, and free at step 4."""
    return ml.open_series(root / "tests/fixtures/clamped-run-v2")


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens)


def loss(source, task=None):
    return ml.loss(source, task, n_sequences=20)


def test_a_users_loader_keeps_the_clamp_or_is_refused(run):
    def weights_alone(path):
        model = copy.deepcopy(run.load(4))
        model.load_state_dict(ml.load_checkpoint(path).state_dict())
        return model

    clamped, free = (loss(each)["loss"].sel(step=3).item() for each in (run, run.bare()))
    assert abs(clamped - free) > 1e-4
    for loader in (ml.load_checkpoint, weights_alone):
        series = ml.open_series(run.path, loader=loader)
        for result in (loss(series).sel(step=3), loss(series.load(3), run.task)):
            assert result["loss"].item() == pytest.approx(clamped, abs=1e-6)
        assert loss(series.bare())["loss"].sel(step=3).item() == pytest.approx(free, abs=1e-6)
    for loader in (lambda p: Wrapper(ml.load_checkpoint(p)), lambda p: weights_alone(p).forward):
        series = ml.open_series(run.path, loader=loader)
        with pytest.raises(ml.MixlensError, match=CLAMP):
            loss(series.load(3), run.task)
        assert loss(series.bare())["loss"].sel(step=3).item() == pytest.approx(free, abs=1e-6)


def test_a_graft_runs_as_its_recipient_and_says_so(run):
    lacks = "the donor was trained with the clamp of 0.0 to previous_token, but"
    options = {"parts": "mlp0", "controls": False, "n_sequences": 20}
    into_free = ml.graft_sweep(run, **options)["warnings"].sel(step=3).item()
    assert lacks in into_free
    into_clamped = ml.graft_sweep(run, into=3, **options).sel(step=4)
    assert "as_in_training" in str(ml.provenance(into_clamped)["settings"])
    grafted = loss(ml.graft(run.load(3), run.load(4), "mlp0"), run.task)["loss"].item()
    after = into_clamped["loss"] + into_clamped["loss_change"].sel(part="mlp0")
    assert after.item() == pytest.approx(grafted, abs=1e-5)
    assert lacks in loss(ml.graft(run.load(4), run.load(3), "0.0"), run.task)["warnings"].item()


def test_a_patch_records_its_donor_and_no_counterfactuals(run):
    result = ml.circuits.patch(run, None, "component", donor=3, n_sequences=20)
    settings = ml.provenance(result)["settings"]
    assert settings["counterfactuals"] is settings["reference"] is None
    assert settings["donor"]["step"] == 3
    assert settings["donor"]["as_in_training"] == [CLAMP]


def test_a_sweep_can_be_bare(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "seed=0")
    sweep = ml.open_sweep(tmp_path)
    for each, series in ((sweep, run), (sweep.bare(), run.bare())):
        xr.testing.assert_equal(loss(each)["loss"].sel(seed=0, drop=True), loss(series)["loss"])
    assert repr(ml.Clamp("0.1").apply(sweep.bare())).startswith("Clamp(")


def test_a_series_with_an_intervention_still_reads_text(run):
    class Tokenizer:
        bos_token = eos_token = eos_token_id = pad_token_id = None

    def with_tokenizer(path):
        model = ml.load_checkpoint(path)
        model.tokenizer = Tokenizer()
        return model

    series = ml.Clamp("0.1").apply(ml.open_series(run.path, loader=with_tokenizer))
    assert isinstance(language_of(series).tokenizer, Tokenizer)


def test_provenance_names_every_intervention(run):
    steered = ml.Steer("mlp0", torch.ones(8), project_out=torch.ones(8)).apply(run.load(3))
    result = loss(ml.Knockout("mlp0.1:3@2", ablation="zero").apply(steered), run.task)
    assert ml.provenance(result)["source"]["predictor"].endswith("clamp of 0.0 to previous_token")


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ("Embed, mlp0", "embed mlp0"),
        ([(0, 1), "unembed embed"], "0.1 embed unembed"),
        ({"embed", "0.1"}, "0.1 embed"),
    ],
)
def test_a_freeze_and_a_graft_read_parts_alike(run, parts, text):
    assert ml.Freeze(parts).parts == text
    one, other = (ml.graft(run.load(4), run.load(0), each) for each in (parts, text))
    torch.testing.assert_close(one.state_dict(), other.state_dict())
    assert one.W_E.equal(run.load(0).W_E)


def test_all_but_in_a_list_cant_turn_round_what_is_frozen():
    assert ml.Freeze("all but embed").parts == "all but embed"
    with pytest.raises(ml.MixlensError, match="in one text"):
        ml.Freeze(["all but 0.1", "embed"])


def test_the_command_line_reads_groups_and_keeps_the_clamp_of_a_single_file(run, cli, tmp_path):
    tokens, groups = run.task.sample(6, seed=0).tokens.tolist(), ["a", "01"] * 3
    rows = (f'"{row}",{group}' for row, group in zip(tokens, groups, strict=True))
    (file := tmp_path / "prompts.csv").write_text("\n".join(["tokens,group", *rows]))
    checkpoint = shutil.copy(run.path / "step_000003.safetensors", tmp_path)
    flags = "--tokens", file, "--groups", file, "--ablation", "zero", "--out", tmp_path / "out"
    ran = cli("knockout", checkpoint, *flags)
    assert "read 2 groups for 6 prompts" in ran.out + ran.err
    [saved] = (tmp_path / "out/results").glob("*.nc")
    assert "as_in_training" in str(ml.provenance(ml.load_result(saved)))
    clamped = ml.Clamp("0.0", pattern="previous_token").apply(run.bare().load(3))
    expected = ml.knockout(clamped, tokens, ablation="zero", groups=groups)["effect_by_group"]
    assert expected["group"].values.tolist() == ["a", "01"]
    xr.testing.assert_allclose(ml.load_result(saved)["effect_by_group"], expected)


def test_edges_and_positions_of_a_clamped_and_steered_run_equal_hooks(run):
    vector, hooked = torch.linspace(-1, 1, 8), run.bare().load(3)

    def previous(pattern, hook):
        keys, pattern = torch.arange(pattern.shape[-1]), pattern.clone()
        pattern[:, 0] = torch.eye(len(keys))[(keys - 1).clamp(min=0)]
        return pattern

    def from_3(x, hook):
        return x + vector * (torch.arange(x.shape[1]) >= 3)[:, None]

    hooked.add_perma_hook("blocks.0.attn.hook_pattern", previous)
    hooked.add_perma_hook("blocks.0.hook_mlp_out", from_3)
    tokens = run.task.sample(8, seed=0).tokens.tolist()
    ragged = [row[:length] for row, length in zip(tokens, [9, 6] * 4, strict=True)]
    circuit = "embed 0.0->mlp0@2:5 0.1@-1 mlp0->logits@3:"
    ours, theirs = (
        ml.circuits.faithfulness(circuit, model, ragged)["faithfulness"].item()
        for model in (ml.Steer("mlp0", vector, at="3:").apply(run.load(3)), hooked)
    )
    assert ours == pytest.approx(theirs, abs=1e-4)
    intact = ml.circuits.faithfulness(circuit, run.bare().load(3), ragged)["faithfulness"].item()
    assert ours != pytest.approx(intact, abs=1e-2)
