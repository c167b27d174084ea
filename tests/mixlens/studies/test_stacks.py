"""Studies that train their runs in stacks, on cores, on GPUs and on Dask."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp.workers import Workers
from mixlens.models import lease as leases
from mixlens.models.loading.stored import read_tensors
from mixlens.models.training.data import training_bytes
from mixlens.studies import jobs, placement
from mixlens.studies.placement import form_stacks
from tests.planning import plan_study

H100 = 80 * 10**9
STUDY = {
    "task": {"length": 8},
    "model": {"d_model": 8, "n_heads": 2},
    "train": {"steps": 6},
    "sweep": {"n_chains": [2, 3], "seed": [0, 1]},
    "analyses": {"loss": {"n_sequences": 8, "checkpoints": 1}},
}


def run(out, overrides=None, **options):
    return ml.run_study(STUDY, out, overrides=overrides, **{"jobs": 1, "progress": False} | options)


def planned(study, out, **overrides):
    return [run.training(out) for run in plan_study(study, {"analyses": {}} | overrides).runs]


def sizes(*arguments):
    return sorted(len(stack) for stack in form_stacks(*arguments))


def stack_sizes(out):
    return [json.loads(file.read_text())["stack"] for file in sorted(out.glob("runs/*/run.json"))]


def weights(out):
    return {file.parent.name: read_tensors(file)[0] for file in out.glob("runs/*/step_000006*")}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), stack=1)


def assert_same_runs(done, alone):
    assert len(weights(alone.out)) == 4
    # The keys' bias has no gradient but rounding noise, which Adam scales up to whole steps.
    ours, theirs = (
        {(r, k): v for r, own in weights(d.out).items() for k, v in own.items() if "b_K" not in k}
        for d in (done, alone)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    xr.testing.assert_allclose(done.results["loss"]["loss"], alone.results["loss"]["loss"])


def test_stacks_on_a_gpu_are_limited_by_tokens_and_memory(tmp_path):
    dense, paper = (planned(name, tmp_path) for name in ("markov-dense", "markov-paper-gpu"))
    estimates = [training_bytes(r.task, r.model, r.recipe) for r in (dense[0], paper[0])]
    assert estimates == pytest.approx([5e6, 0.4e9], rel=0.15)
    assert sizes(dense, 1, H100) == [128]
    assert sizes(dense, 3, H100) == [42, 43, 43]
    assert sizes(paper, 1, H100) == [5, 5]
    assert sizes(paper, 4, H100) == [2, 2, 3, 3]
    assert sizes(paper, 1, 2 * 10**9) == [2] * 5
    assert sizes(paper, 1, 10**8) == [1] * 10
    assert sizes(paper, 4, 10**8, 10) == [10]


def test_stacks_on_a_cpu_are_of_small_steps_and_keep_all_cores_busy(tmp_path):
    assert sizes(planned("coins", tmp_path), 2, 0) == [1] * 6
    assert sizes(planned("markov", tmp_path), 2, 0) == [6, 6]
    assert sizes(planned(STUDY, tmp_path), 2, 0) == [2, 2]
    assert sizes(planned(STUDY, tmp_path), 16, 0) == [1] * 4
    uneven = planned(STUDY, tmp_path, **{"sweep.steps": [10, 1000], "sweep.d_model": [8, 16]})
    stacks = form_stacks(uneven, 2, 0)
    kinds = [{(r.recipe.steps, r.model.d_model) for r in stack} for stack in stacks]
    assert kinds[::2] == kinds[1::2] == [{(1000, 16)}, {(1000, 8)}, {(10, 16)}, {(10, 8)}]
    assert sorted(r.folder for stack in stacks for r in stack) == sorted(r.folder for r in uneven)


@pytest.mark.slow
def test_a_study_continues_with_another_stack_and_without_its_finished_runs(tmp_path, alone):
    run(tmp_path, {"steps": 3}, stack=2)
    assert stack_sizes(tmp_path) == [2] * 4
    run(tmp_path, {"n_chains": 2, "seed": 0}, overwrite=True)  # or it would keep all four runs
    done = run(tmp_path, stack=3)
    assert stack_sizes(tmp_path) == [1, 3, 3, 3]
    assert_same_runs(done, alone)


def test_a_run_that_diverges_leaves_its_stack_whole(tmp_path):
    done = run(tmp_path, {"sweep.lr": [0.01, 1e30], "seed": 0}, stack=4)
    assert stack_sizes(tmp_path) == [4] * 4
    assert ["lr=1e" in failure and "diverged" in failure for failure in done.failures] == [True] * 2
    assert (done.results["loss"]["run_status"].sel(lr=0.01) == "finished").all()


def test_progress_counts_every_run_of_a_stack(tmp_path, capsys):
    run(tmp_path, stack=4, progress=True)
    assert "[4/4]" in capsys.readouterr().err


def test_a_stack_stops_with_its_study(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_REPORT_SECONDS", 0)
    with leases.lease(tmp_path) as held:
        threading.Timer(0.3, held.path.unlink).start()
        with pytest.raises(Exception, match="was stopped"):
            jobs.train_job(planned(STUDY, tmp_path, steps=10**7), held)
    assert not list(tmp_path.rglob(leases.LOCK))


def test_the_locks_of_a_dead_stack_expire_together(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.3)
    monkeypatch.setattr(leases, "_last_beats", {})
    folders = [tmp_path / str(number) for number in range(128)]
    for folder in folders:
        folder.mkdir()
        (folder / leases.LOCK).write_text(json.dumps({"pid": 1, "host": "elsewhere"}))
    start = time.monotonic()
    for folder in folders:
        with leases.lease(folder) as held:
            assert held.is_held()
    assert 0.3 < time.monotonic() - start < 128 * 0.3 / 4


@pytest.mark.parametrize(
    ("stack", "message"),
    [(0, "at least 1"), (2.5, "whole number"), (True, "whole number"), (10**6, "past the limit")],
)
def test_a_bad_stack_is_refused_before_any_work(tmp_path, stack, message):
    with pytest.raises(ml.MixlensError, match=message):
        run(tmp_path / "out", stack=stack)
    assert not (tmp_path / "out").exists()


def test_the_commands_take_a_stack(cli, tmp_path):
    small = [f"--set={each}" for each in ("sweep.seed=0,1,2", "steps=1", "length=8")]
    assert cli("train", "--out", tmp_path, *small, "--stack", 2, "--jobs", 1).status == 0
    assert stack_sizes(tmp_path) == [1, 2, 2]
    for words in ("train", "--out", tmp_path / "a"), ("study", "mess3", "--dry-run"):
        done = cli(*words, "--stack", 0)
        assert (done.status, "stack must be" in done.err) == (2, True)


def test_without_a_gpu_the_message_says_how_to_run_on_a_cpu(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    small = "sweep.n_chains=4", "sweep.seed=0,1", "steps=1", "length=8"
    words = "train", "markov-dense", "--out", tmp_path, "--jobs=1", *(f"--set={s}" for s in small)
    refused = cli(*words)
    assert (refused.status, list(tmp_path.iterdir())) == (2, [])
    assert cli(*words, *refused.err.partition("add ")[2].split()).status == 0


def test_running_out_of_gpu_memory_names_the_stack(tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(jobs, "train_stack", too_large)
    with pytest.raises(ml.MixlensError, match="smaller --stack"):
        run(tmp_path, stack=4)


class PretendedGpus:
    """Jobs that do no GPU work, and note who trains at once and who analyses."""

    def __init__(self, monkeypatch):
        self.training, self.most, self.stacks, self.analysts = 0, 0, [], set()
        monkeypatch.setattr(jobs, "train_stack", self.train)
        monkeypatch.setattr(jobs, "_measure", self.measure)
        monkeypatch.setattr(jobs, "open_series", lambda *_, **__: None)

    def train(self, stack, _):
        self.training += 1
        self.most = max(self.most, self.training)
        self.stacks.append(len(stack))
        time.sleep(0.2)
        self.training -= 1
        return [None] * len(stack)

    def measure(self, run, series, name, analysis, report, outcome):
        self.analysts.add(threading.get_ident())
        time.sleep(0.2)
        outcome.results[name] = ml.MixlensError("not measured")


@pytest.mark.parametrize(("gpus", "stacks"), [(1, [4]), (2, [2, 2])])
def test_one_process_trains_on_each_gpu_and_all_analyse(tmp_path, monkeypatch, gpus, stacks):
    @contextmanager
    def threads(count, all_gpus):
        with ThreadPoolExecutor(count) as pool:
            yield Workers(pool, count) if count > 1 else Workers()

    monkeypatch.setattr(placement, "start_workers", threads)
    monkeypatch.setattr(placement, "find_gpu", lambda device: (device, H100))
    monkeypatch.setattr(placement, "default_jobs", lambda d, _: 16 if d == {"cpu"} else gpus)
    seen = PretendedGpus(monkeypatch)
    run(tmp_path, {"device": "cuda"}, jobs=None)
    assert (seen.stacks, seen.most, len(seen.analysts)) == (stacks, gpus, 4)


def test_a_study_on_mps_trains_in_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(ml.MixlensError, match="device is mps, but torch sees no such GPU"):
        run(tmp_path, {"device": "mps"})
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: H100)
    seen = PretendedGpus(monkeypatch)
    run(tmp_path, {"device": "mps"})
    assert seen.stacks == [4]


@pytest.mark.parametrize(("device", "claimed"), [("cpu", False), ("cuda:1", False), ("cuda", True)])
def test_workers_claim_a_gpu_only_if_any_will_do(monkeypatch, device, claimed):
    seats = []

    def pool(count, initializer, initargs, env):
        seats.append(initargs[1])
        return SimpleNamespace(shutdown=lambda kill_workers: None)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(placement, "find_gpu", a_shared_gpu)
    monkeypatch.setattr("loky.ProcessPoolExecutor", pool)
    with placement.place([ml.TrainConfig(device=device)] * 2, 2, None):
        pass
    with ml.computing(jobs=2, device=device):
        pass
    assert [folder is not None for folder in seats] == [claimed, claimed]


@pytest.fixture(scope="module")
def client():
    from distributed import Client

    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    local |= {"dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **local) as client:
        yield client


@pytest.mark.slow
def test_dask_workers_each_get_a_stack(tmp_path, client, alone):
    done = run(tmp_path, client=client)
    assert stack_sizes(tmp_path) == [2] * 4
    assert_same_runs(done, alone)


def a_shared_gpu(device):
    return "the only one", H100


def test_dask_workers_that_share_a_gpu_train_in_turns(tmp_path, client, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ml.MixlensError, match="no such GPU on any worker"):
        run(tmp_path, {"device": "cuda"}, client=client)
    monkeypatch.setattr(placement, "find_gpu", a_shared_gpu)
    seen = PretendedGpus(monkeypatch)
    run(tmp_path, {"device": "cuda", "sweep.seed": [0, 1, 2, 3]}, client=client, stack=4)
    assert (seen.stacks, seen.most, len(seen.analysts)) == ([4, 4], 1, 2)
