from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import mixlens as ml
from mixlens.models.training import data
from mixlens.models.training.data import Feed, require_stream
from mixlens.models.training.stack import Training
from mixlens.seeds import derive_seed
from mixlens.tasks import sampling

CPU, META = torch.device("cpu"), torch.device("meta")
TASKS = {
    "markov": ml.MarkovMixture(4, 3, length=8),
    "many tokens": ml.MarkovMixture(2, 2, length=8, token_ids=[300, 5], bos=1),
    "coins": ml.CoinMixture(max_flips=7),
    "hmm": ml.HiddenMarkovMixture.mess3(length=8),
    "dyck": ml.DyckMixture(max_brackets=6, noise="informative"),
}


def run(task, **recipe):
    recipe = {"batch_size": 4, "steps": 20, "stream": "device"} | recipe
    return Training(task, ml.ModelConfig(), ml.TrainConfig(**recipe))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(data, "_BLOCK_TOKENS", 1)


@pytest.mark.parametrize("targets", ["sampled", "exact"])
@pytest.mark.parametrize("name", TASKS)
def test_the_host_s_stream_is_the_task_s_own_sample(name, targets, small_blocks):
    task = TASKS[name]
    examples = Feed([run(task, stream="host", seed=3, targets=targets)], CPU).examples(10)
    batch = task.sample(32, seed=derive_seed(3, "batches", 1))[4:8]
    wanted = F.one_hot(batch.targets.clamp(min=0), task.d_vocab_out) * batch.mask[..., None].float()
    if targets == "exact":
        scored = torch.isin(batch.targets, torch.tensor(task.scored_tokens))
        wanted[scored] = task.bayes(batch.tokens).exp()[scored]
    assert torch.equal(examples.tokens[0], batch.tokens)
    assert torch.equal(examples.counted[0], batch.mask)
    torch.testing.assert_close(examples.wanted[0], wanted)


@pytest.mark.parametrize("name", TASKS)
def test_a_run_s_data_ignores_the_stack_the_blocks_and_the_device(name, small_blocks, monkeypatch):
    own, steps = run(TASKS[name], seed=1), (1, 8, 9, 20, 21)
    alone = list(map(Feed([own], CPU).examples, steps))
    assert not torch.equal(alone[0].tokens, alone[1].tokens)
    monkeypatch.setattr(sampling, "HOST", None)
    monkeypatch.setattr(data, "_MAX_BLOCK_STEPS", 7)
    feed = Feed([run(TASKS[name], seed=2), own], CPU)
    for step, expected in zip(steps, alone, strict=True):
        stacked = feed.examples(step)
        assert not torch.equal(stacked.tokens[0], stacked.tokens[1])
        for field, value in vars(expected).items():
            torch.testing.assert_close(getattr(stacked, field)[1:], value)


class Counting(TorchDispatchMode):
    launches = copies = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta and not function.is_view:
            self.launches += 1
            self.copies += any(torch.is_tensor(x) and x.is_cpu and x.ndim > 0 for x in args)
        return result


@pytest.mark.parametrize(("stream", "copies"), [("host", 1), ("device", 0)])
@pytest.mark.parametrize("name", TASKS)
def test_a_block_never_waits_for_the_device(name, stream, copies, small_blocks):
    task = TASKS[name]
    feed = Feed([run(task, stream=stream, seed=seed, steps=9000) for seed in range(2)], META)
    feed.examples(1)
    with Counting() as counted:
        assert feed.examples(2000).wanted.shape == (2, 4, task.length, task.d_vocab_out)
    assert counted.copies == copies


def test_the_demo_s_data_takes_few_launches_and_stops_at_the_last_step():
    feed = Feed([run(ml.MarkovMixture(512), batch_size=16, steps=1500)], META)
    with Counting() as counted:
        feed.examples(1)
    assert counted.launches < 200
    with Counting() as counted:
        feed.examples(1000)
    assert counted.launches <= 2
    assert feed._block_of(1400) == range(1025, 1501)


class Short(ml.MarkovMixture):
    def sample(self, n, *, seed=0):
        batch = super().sample(n, seed=seed)
        return ml.Batch(batch.tokens[:, :5], batch.targets[:, :5], batch.mask[:, :5])


class Wrapping(ml.MarkovMixture):
    def sample_from(self, uniforms):
        batch = super().sample_from(uniforms)
        return replace(batch, targets=batch.targets + 256)


def test_a_short_batch_is_padded():
    examples = Feed([run(Short(2, length=8), stream="host")], CPU).examples(1)
    assert examples.counted[0].tolist() == [[True] * 5 + [False] * 3] * 4
    torch.testing.assert_close(examples.wanted.sum(dim=-1), examples.counted.float())


@pytest.mark.parametrize(
    ("task", "message"), [(Short(2), "needs sample_from"), (Wrapping(2), "is not this task's")]
)
def test_a_task_that_can_t_give_the_device_s_stream_is_refused(task, message):
    require_stream(task, ml.TrainConfig())
    with pytest.raises(ml.MixlensError, match=message):
        require_stream(task, ml.TrainConfig(stream="device"))
