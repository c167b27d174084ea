"""Revisions and series of revisions, against a server on this machine that answers as the hub does."""

import hashlib
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import mixlens as ml
from tests.both_versions import state_dict_3

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

TOKENS = torch.randint(13, (2, 12), generator=torch.Generator().manual_seed(1))
STEPS = (0, 2, 16, 1000, 20000)
OLMO_2 = [f"stage1-step{n}000-tokens{4 * n + 1}B" for n in (1, 2, 10)]
OLMO_2 += [f"stage2-ingredient{i}-step{n}000-tokens{4 * n}B" for i in (1, 2) for n in (1, 3)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        status, headers, body = self.server.answer(self.command, unquote(urlparse(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    """`branches` and `tags` give each repository's folders by revision."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.tags, self.requests, self.downloads = {}, {}, [], []
        self.failing = {}  # the status for each path that holds these words

    @staticmethod
    def commit(folder):
        return hashlib.sha1(str(folder).encode()).hexdigest()

    def weights(self):
        return sorted(folder for folder, file in self.downloads if file.endswith(".safetensors"))

    def answer(self, method, path):
        self.requests.append(path)
        for status in (status for words, status in self.failing.items() if words in path):
            return status, {}, b""
        words = path.removeprefix("/api/models").strip("/").split("/")
        name, (kind, revision, *file) = "/".join(words[:2]), words[2:] + [""] * (4 - len(words))
        if name not in self.branches:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        refs = {"branches": self.branches[name], "tags": self.tags.get(name, {}), "converts": {}}
        if kind == "refs":
            listed = {
                key: [{"name": n, "ref": n, "targetCommit": self.commit(f)} for n, f in of.items()]
                for key, of in refs.items()
            }
            return 200, {}, json.dumps(listed).encode()
        folders = refs["branches"] | refs["tags"]
        folders |= {self.commit(folder): folder for folder in folders.values()}
        if (folder := folders.get(revision or "main")) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers, files = {"X-Repo-Commit": self.commit(folder)}, sorted(folder.iterdir())
        if kind in ("", "revision"):
            siblings = [{"rfilename": each.name} for each in files]
            about = {"id": name, "sha": self.commit(folder), "siblings": siblings}
            return 200, {}, json.dumps(about).encode()
        if kind == "tree" and not file:
            tree = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": self.commit(f)}
                for f in files
            ]
            return 200, {}, json.dumps(tree).encode()
        if not (wanted := folder.joinpath(*file)).is_file():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        self.downloads += [(folder.name, wanted.name)] * (method == "GET")
        return 200, headers | {"ETag": self.commit(wanted)}, wanted.read_bytes()


@pytest.fixture(scope="module")
def run(write_hugging_face, tmp_path_factory):
    """The folder and the model of each step."""
    root = tmp_path_factory.mktemp("run")
    fields = {"family": "gpt_neox", "intermediate_size": 8, "rotary_pct": 0.5}
    return {n: (root / str(n), write_hugging_face(root / str(n), seed=n, **fields)) for n in STEPS}


@pytest.fixture
def hub(run, tmp_path, monkeypatch):
    """The hub's package has read its environment already, so its settings are changed directly."""
    server = Hub()
    steps = {f"step{n}": folder for n, (folder, _) in run.items()}
    server.branches["lab/pythia"] = steps | {"main": steps["step20000"]}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "home/assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    look_up = socket.getaddrinfo

    def only_here(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_here)
    yield server
    server.shutdown()
    server.server_close()


def assert_is_step(model, run, step):
    torch.testing.assert_close(model(TOKENS).logits, run[step][1](TOKENS).logits)


def test_a_revision_is_named_in_the_provenance(hub, run):
    model = ml.load_checkpoint("hf://lab/pythia@step16")
    assert_is_step(model, run, 16)
    source = ml.provenance(ml.loss(model, TOKENS.repeat(10, 1)))["source"]
    assert (source["revision"], source["commit"]) == ("step16", hub.commit(run[16][0]))
    assert_is_step(ml.load_checkpoint(f"hf://lab/pythia@{hub.commit(run[2][0])}"), run, 2)
    assert_is_step(ml.load_checkpoint("hf://lab/pythia"), run, 20000)


def test_a_series_is_thinned_before_anything_is_downloaded(hub, run):
    series = ml.open_series("hf://lab/pythia")
    assert (series.steps, hub.downloads) == (list(STEPS), [])
    assert "'hf://lab/pythia', 5 checkpoints" in repr(series)
    hub.branches["lab/pythia"] |= {"step16": run[2][0], "kept": run[16][0]}  # a later push
    series = pickle.loads(pickle.dumps(series.thinned(3)))
    source = ml.provenance(ml.loss(series, TOKENS.repeat(10, 1)))["source"]
    assert hub.weights() == ["0", "16", "20000"]
    assert source["path"] == "hf://lab/pythia"
    assert [each["revision"] for each in source["revisions"]] == ["step0", "step16", "step20000"]
    assert_is_step(series.load(16), run, 16)


@pytest.mark.parametrize(
    ("names", "wanted", "steps", "left_out"),
    [
        (["checkpoint-10", "checkpoint-400000", "checkpoint-900"], "", [10, 900, 400000], None),
        (
            ["step1000-tokens4B", "step0-tokens0B", "step20000-tokens84B"],
            "",
            [0, 1000, 20000],
            None,
        ),
        (["step-50k-token-105B", "step-240k-token-503B"], "", [50000, 240000], None),
        (["global_step10", "global_step200", "v1.0"], "", [10, 200], "leaves out v1.0"),
        (
            ["step1-tokens1B", "step2-tokens2B", "step2-tokens3B"],
            "",
            [1],
            "out step2-tokens2B, step2",
        ),
        (OLMO_2, "@stage1-*", [1000, 2000, 10000], None),
        (OLMO_2, "@stage2-ingredient2-*", [1000, 3000], None),
        (["step1-seed0", "step2-seed0", "step1-seed1"], "@step*-seed1", [1], None),
        (["step1", "step1-ema"], "@step*", [1], None),
    ],
)
def test_the_names_of_steps(hub, run, recwarn, names, wanted, steps, left_out):
    hub.branches["lab/x"] = {}
    refs = hub.tags if names[0].startswith("checkpoint") else hub.branches
    refs["lab/x"] = dict.fromkeys(names, run[0][0])
    if left_out:
        with pytest.warns(ml.MixlensWarning, match=left_out):
            series = ml.open_series(f"hf://lab/x{wanted}")
    else:
        series = ml.open_series(f"hf://lab/x{wanted}")
        assert not recwarn.list
    assert series.steps == steps


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://lab/olmo", r"several series.*@stage1-step\*-tokens\*"),
        ("hf://lab/olmo@stage2-*", "several series.*@stage2-ingredient1-step"),
        ("hf://lab/olmo@stage3-*", r"no branch or tag.*stage1-step\*-tokens\* \(3 revisions\)"),
        ("hf://lab/pythia@step3", "no such branch"),
        ("hf://lab/absent", "no such repository"),
        ("hf://lab/pythia@", "neither"),
        ("hf://../pythia", "neither"),
        (["hf://lab/pythia@step2", "model.pt"], "mixes"),
    ],
)
def test_refusals(hub, run, name, message):
    hub.branches["lab/olmo"] = dict.fromkeys(OLMO_2, run[0][0])
    with pytest.raises(ml.MixlensError, match=message):
        ml.open_series(name)


@pytest.mark.slow
def test_chosen_revisions_and_a_loader(hub, run):
    assert ml.open_series(["hf://lab/pythia@step16", "hf://lab/pythia@step2"]).steps == [2, 16]
    assert ml.open_series({7: "hf://lab/pythia"}).steps == [7]
    assert hub.weights() == []
    series = ml.open_series("hf://lab/pythia", loader=lambda folder: ml.load_checkpoint(folder))
    assert_is_step(series.load(2), run, 2)
    hub.branches["lab/one"] = {"main": run[0][0]}
    with pytest.warns(ml.MixlensWarning, match="numbered from 0"):
        assert ml.open_series("hf://lab/one").steps == [0]
    with pytest.raises(ml.MixlensError, match="several revisions"):
        ml.load_checkpoint("hf://lab/pythia@step*")


@pytest.mark.slow
def test_shards_and_the_tokenizer_of_a_revision(hub, run, write_tokenizer, tmp_path):
    for name, words in [("main", "ab"), ("own", "ba"), ("none", None)]:
        run[2][1].save_pretrained(tmp_path / name, max_shard_size="4KB")
        if words:
            write_tokenizer(tmp_path / name, words)
    hub.branches["lab/x"] = {name: tmp_path / name for name in ("main", "own", "none")}
    model = ml.load_checkpoint("hf://lab/x@own")
    assert_is_step(model, run, 2)
    assert model.tokenizer.encode("a") == [2]
    assert ml.load_checkpoint("hf://lab/x@none").tokenizer.encode("a") == [1]


def test_offline(hub, run, random_model, write_tokenizer, tmp_path, monkeypatch):
    toy = random_model(attn_only=True, d_vocab=13)
    write_tokenizer(tmp_path / "words")
    (tmp_path / "toy").mkdir()
    torch.save(state_dict_3(toy), tmp_path / "toy/model_final.pth")
    config = {"n_layers": 2, "d_model": 16, "tokenizer_name": "NeelNanda/words", "control": 1}
    (tmp_path / "toy/config.json").write_text(json.dumps(config))
    hub.branches |= {f"NeelNanda/{name}": {"main": tmp_path / name} for name in ("toy", "words")}
    ml.load_checkpoint("hf://NeelNanda/toy")
    ml.open_series("hf://lab/pythia").load(16)
    ml.load_checkpoint("hf://lab/pythia@step2")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    model = ml.load_checkpoint("hf://NeelNanda/toy")
    assert torch.equal(model(TOKENS), toy(TOKENS))
    assert model.to_tokens("b", prepend_bos=False).item() == 2
    assert_is_step(ml.load_checkpoint("hf://lab/pythia@step16"), run, 16)
    with pytest.warns(ml.MixlensWarning, match="not in the cache"):
        status = ml.loss(ml.open_series("hf://lab/pythia"), TOKENS.repeat(10, 1))["status"]
    assert status.step[status == "ok"].values.tolist() == [2, 16]
    assert "not in the cache" in status.sel(step=0).item()
    shutil.rmtree(tmp_path / "home/assets")  # as if another program had filled the cache
    with pytest.warns(ml.MixlensWarning, match="only some may be in the cache"):
        assert_is_step(ml.open_series("hf://lab/pythia").load(), run, 2)
    assert hub.requests == []


def test_a_mirror_that_answers_a_plain_404(hub, run):
    hub.failing = {"adapter_config.json": 404, "tokenizer": 404}
    assert_is_step(ml.load_checkpoint("hf://lab/pythia@step16"), run, 16)
    hub.failing = {"/": 503}
    with pytest.warns(ml.MixlensWarning, match="503"):
        assert_is_step(ml.load_checkpoint("hf://lab/pythia@step16"), run, 16)


@pytest.mark.parametrize("status", [429, 503])
def test_a_failing_hub_is_quoted(hub, run, monkeypatch, status):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    name, said = "hf://lab/pythia@step16", f"the hub answered {status}"
    hub.failing = {"/": status}
    with pytest.raises(ml.MixlensError, match=said):
        ml.open_series("hf://lab/pythia")
    for words in ("/", "adapter_config.json", "model.safetensors", "tokenizer.json"):
        hub.failing = {words: status}
        with pytest.raises(ml.MixlensError, match=said):
            ml.load_checkpoint(name)

    hub.failing = {}
    ml.open_series("hf://lab/pythia").load(16)
    hub.failing = {"/": status}
    with pytest.warns(ml.MixlensWarning, match=f"last seen.*{said}"):
        assert ml.open_series("hf://lab/pythia").steps == list(STEPS)
    with pytest.warns(ml.MixlensWarning, match=f"last seen.*{said}"):
        assert_is_step(ml.load_checkpoint(name), run, 16)


def test_a_commit_doesnt_identify_what_a_loader_makes_of_it(hub):
    assert ml.open_series("hf://lab/pythia").checkpoint_key(0)
    assert ml.open_series("hf://lab/pythia", loader=torch.load).checkpoint_key(0) is None


@pytest.mark.slow
def test_commands_cache_results_by_commit(hub, run, cli, tmp_path):
    (tmp_path / "task.toml").write_text("n_chains = 2\nn_states = 3\nlength = 12")
    flags = "--task", tmp_path / "task.toml", "--n-sequences", 20, "--json"
    first = cli("loss", "hf://lab/pythia", "--checkpoints", 2, *flags).json()
    assert ([row["step"] for row in first], hub.weights()) == ([0, 20000], ["0", "20000"])
    assert cli("loss", "hf://lab/pythia", *flags).json()[0]["loss"] == first[1]["loss"]

    shutil.rmtree(tmp_path / "home/hub")
    hub.downloads.clear()
    assert cli("loss", "hf://lab/pythia@step*", "--checkpoints", 2, *flags).json() == first
    assert hub.downloads == []
    hub.branches["lab/pythia"]["step0"] = run[2][0]
    (tmp_path / "runs.toml").write_text('[[run]]\npath = "hf://lab/pythia"\nsize = 14')
    moved = cli("loss", tmp_path / "runs.toml", "--checkpoints", 2, *flags).json()
    assert [new["loss"] == old["loss"] for new, old in zip(moved, first, strict=True)] == [0, 1]
    assert hub.weights() == ["2"]

    [record] = cli("inspect", "hf://lab/pythia@*", "--json").json()
    assert (record["steps"], hub.weights()) == (list(STEPS), ["2", "20000"])


@pytest.mark.slow
def test_a_command_follows_hf_endpoint(hub, run, tmp_path):
    names = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "own")}
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | names
    words = sys.executable, "-m", "mixlens", "inspect", "hf://lab/pythia@step16", "--json"
    done = subprocess.run(words, env=environment, check=True, capture_output=True)
    assert json.loads(done.stdout)[0]["commit"] == hub.commit(run[16][0])
    assert hub.weights() == ["16"]
    assert all(b"reading the checkpoints" in line for line in done.stderr.splitlines())  # progress
