"""Studies that are killed, extended, locked, short of disk, or spread over a cluster."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest
import tomli_w
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp import cache
from mixlens.interp.analyses import context
from mixlens.interp.workers import take_seat
from mixlens.models import lease as leases
from mixlens.models.loading.stored import read_tensors
from mixlens.models.training.trainer import Trainer
from mixlens.studies import running
from mixlens.studies.measuring import Measurement

STUDY = {
    "task": {"n_chains": 2, "length": 8},
    "model": {"d_model": 8, "n_heads": 2},
    "train": {"steps": 20, "optimizer": "muon", "dropout": 0.1},
    "sweep": {"seed": [0, 1]},
    "analyses": {"context": {"n_sequences": 8}},
}
LONG = STUDY | {"train": STUDY["train"] | {"steps": 1500, "checkpoints_per_decade": 20}}


def run(study, out, **options):
    return ml.run_study(study, out, **{"jobs": 1, "progress": False} | options)


def weights(out):
    return {str(f.relative_to(out)): read_tensors(f)[0] for f in out.glob("runs/*/*.safetensors")}


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@pytest.mark.slow
def test_a_larger_study_computes_only_what_is_new(tmp_path, monkeypatch):
    first = run(STUDY, tmp_path)
    steps, analysed = (
        counting(monkeypatch, Trainer, "step"),
        counting(monkeypatch, context, "Caller"),
    )
    xr.testing.assert_identical(run(STUDY, tmp_path).results["context"], first.results["context"])
    assert (len(steps), len(analysed)) == (0, 0)
    larger = run(STUDY, tmp_path, overrides={"steps": 22, "sweep.seed": [0, 1, 2]})
    # The two runs that are extended take their steps together, as a stack.
    assert (len(steps), len(analysed)) == (2 + 22, 1 + 1 + len(larger.sweep.series(seed=2)))
    analysed.clear()
    for file in tmp_path.glob("runs/seed=0/cache/*"):
        file.write_bytes(file.read_bytes()[:100])
    run(tmp_path, tmp_path)
    assert len(analysed) == len(larger.sweep.series(seed=0))


@pytest.mark.slow
def test_a_study_does_again_only_what_has_changed(tmp_path, monkeypatch):
    first = run(STUDY, tmp_path)
    drawn, reports = (counting(monkeypatch, running, name) for name in ("draw", "report_into"))
    analysed = counting(monkeypatch, Measurement, "run")
    again = run(STUDY, tmp_path)
    assert (len(analysed), len(drawn), len(reports)) == (0, 0, 0)
    assert (again.figures, again.findings) == (first.figures, first.findings)
    more = {"analyses.loss": {"n_sequences": 8}}
    assert list(run(STUDY, tmp_path, overrides=more).results) == ["context", "loss"]
    assert (len(analysed), len(drawn), len(reports)) == (2, 1, 1)
    first.figures[0].unlink()
    run(STUDY, tmp_path)
    assert first.figures[0].is_file()


@pytest.mark.slow
def test_the_cache_knows_settings_and_code(tmp_path, monkeypatch):
    first = run(STUDY, tmp_path).results["context"]
    other = run(STUDY, tmp_path, overrides={"analyses.context.seed": 1}).results["context"]
    assert not other["kl"].equals(first["kl"])
    analysed = counting(monkeypatch, context, "Caller")
    monkeypatch.setattr(cache, "_code", lambda: "fixed")
    run(STUDY, tmp_path)
    assert len(analysed) == first["kl"].isel(data=0, context=0).size


def test_a_live_lock_refuses_and_a_dead_one_does_not(tmp_path, monkeypatch):
    for name, seconds in {"HEARTBEAT": 0.02, "_PATIENCE": 0.1}.items():
        monkeypatch.setattr(leases, f"{name}_SECONDS", seconds)
    task = ml.MarkovMixture(2, length=8)
    with leases.lease(tmp_path) as held, pytest.raises(ml.MixlensError, match="in use by process"):
        ml.train(task, tmp_path, steps=1)
    gone = subprocess.Popen([sys.executable, "-c", ""])
    gone.wait()
    held.path.write_text(json.dumps(json.loads(held.token) | {"pid": gone.pid}))
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 1e9)
    assert ml.train(task, tmp_path, steps=1).steps == [0, 1]
    held.path.write_text(json.dumps({"pid": os.getpid(), "host": "elsewhere"}))
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.2)
    assert ml.train(task, tmp_path, steps=2).steps == [0, 1, 2]
    with pytest.raises(ml.MixlensError, match="taken over"):
        ml.train(task, tmp_path, steps=5, progress=lambda step: held.path.write_text("another"))
    assert ml.open_series(tmp_path).steps == [0, 1, 2]


@pytest.mark.slow
def test_a_full_disk_loses_nothing_else(tmp_path, monkeypatch):
    sync = os.fsync

    def fills_up(descriptor):
        if any(tmp_path.glob("a/runs/seed=0/*000013*")) and any(
            tmp_path.glob("a/runs/seed=0/.*partial")
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        done = run(STUDY, tmp_path / "a")
    assert ["No space left" in failure for failure in done.failures] == [True]
    assert done.results["context"]["run_status"].sel(seed=1) == "finished"
    assert not list(tmp_path.rglob("*.partial"))
    run(STUDY, tmp_path / "a"), run(STUDY, tmp_path / "b")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


def test_dry_run_estimates_and_writes_nothing(cli, tmp_path):
    (tmp_path / "s.toml").write_text(tomli_w.dumps(STUDY))
    done = cli("study", tmp_path / "s.toml", "--dry-run", "--out", tmp_path / "out")
    assert "Estimate for 2 runs" in done.err
    assert ("[train]" in done.out, (tmp_path / "out").exists()) == (True, False)


def test_workers_take_different_gpus(tmp_path):
    assert [take_seat(str(tmp_path)) for _ in range(3)] == [0, 1, 2]


@pytest.mark.gpu
def test_a_study_on_cuda_agrees_with_the_cpu(tmp_path):
    plain = {"dropout": 0.0, "optimizer": "adamw"}
    found = [run(STUDY, tmp_path / d, overrides=plain | {"device": d}) for d in ("cpu", "cuda")]
    xr.testing.assert_allclose(*(done.results["context"]["kl"] for done in found), atol=1e-3)
    with ml.computing(device="cuda"):
        there = ml.knockout(found[0].sweep, n_sequences=8)
    xr.testing.assert_allclose(
        there["effect"], ml.knockout(found[0].sweep, n_sequences=8)["effect"], atol=1e-3
    )


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    (folder / "long.toml").write_text(tomli_w.dumps(LONG))
    return folder / "long.toml", run(folder / "long.toml", folder / "out")


@contextmanager
def process(*words, **options):
    command = [sys.executable, "-m", *map(str, words)]
    child = subprocess.Popen(command, start_new_session=True, text=True, **options)
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def saved(out):
    return len(list(out.glob("runs/*/step_*")))


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_weights(undisturbed, tmp_path):
    file, expected = undisturbed
    rng = random.Random(0)
    for goal in sorted(rng.sample(range(1, saved(expected.out) - 8), 4)):
        with process("mixlens", "study", file, "--out", tmp_path, "--jobs", 1) as child:
            goal = max(goal, saved(tmp_path) + 1)
            wait_for(lambda: saved(tmp_path) >= goal or child.poll() is not None)  # noqa: B023
            time.sleep(rng.random() * 0.05)
        assert weights(tmp_path)
    done = run(file, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(expected.out), rtol=0, atol=0)
    xr.testing.assert_equal(done.results["context"], expected.results["context"])
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker_and_says_how_to_continue(undisturbed, tmp_path):
    words = "study", undisturbed[0], "--out", tmp_path, "--jobs", 2, "--set", "steps=10000000"
    # A shell's background job ignores SIGINT, and its children would inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with process("mixlens", *words, stderr=subprocess.PIPE, preexec_fn=listen) as child:
        wait_for(lambda: len(list(tmp_path.glob("runs/*/resume*"))) == 2)
        workers = psutil.Process(child.pid).children(recursive=True)
        os.killpg(child.pid, signal.SIGINT)
        message = child.communicate(timeout=120)[1]
        assert (child.returncode, "Traceback" in message) == (130, False)
        assert "run the same command again" in message
        alive = psutil.wait_procs(workers, timeout=20)[1]
        assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_numbers_though_a_worker_is_killed(
    undisturbed, tmp_path, cli
):
    from distributed import Client

    file, expected = undisturbed
    out, card = tmp_path / "out", tmp_path / "scheduler.json"
    local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    worker = "dask", "worker", "--scheduler-file", card, "--nthreads", 1, "--no-nanny", *local
    with (
        process("dask", "scheduler", "--port", 0, "--scheduler-file", card, *local),
        process(*worker) as first,
        process(*worker) as second,
    ):
        wait_for(lambda: card.exists() and "}" in card.read_text())
        address = json.loads(card.read_text())["address"]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            series = expected.sweep.series(seed=0).thinned(3)
            with ml.computing(client=client):
                remote = ml.knockout(series, n_sequences=8)
            xr.testing.assert_allclose(remote, ml.knockout(series, n_sequences=8))
            # Below /proc/self each process sees its own folder, as on an unshared disk.
            private = f"/proc/self/fd/{os.dup2(os.open(tmp_path, os.O_RDONLY), 900)}/private"
            refused = cli("study", file, "--out", private, "--scheduler", address)
            os.close(900)
            assert (refused.status, "can't see" in refused.err) == (2, True)
        with process("mixlens", "study", file, "--out", out, "--scheduler", address) as child:
            wait_for(lambda: any(out.glob("runs/*/step_000200*")))
            lock = next(out.glob("runs/*/step_000200*")).with_name(".lock")
            {first.pid: first, second.pid: second}[json.loads(lock.read_text())["pid"]].kill()
            assert child.wait(timeout=600) == 0
    torch.testing.assert_close(weights(out), weights(expected.out), rtol=0, atol=0)
    xr.testing.assert_equal(ml.load_result(out / "results/context.nc"), expected.results["context"])
