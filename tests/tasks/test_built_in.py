"""A built-in task's table `[task]` follows from its constructor."""

import pickle

import pytest

import mixlens as ml
from mixlens.tasks.storage import BUILT_IN, task_digest
from mixlens.tasks.task_files import array_keys, build_task, parse_task, specs_by_kind

TASKS = {
    "markov": ml.MarkovMixture,
    "coins": ml.CoinMixture,
    "dyck": ml.DyckMixture,
    "urns": ml.UrnMixture,
    "mess3": ml.HiddenMarkovMixture.mess3,
    "regression": ml.RegressionMixture,
}


@pytest.mark.parametrize("kind", TASKS)
def test_an_empty_table_and_a_stored_task_give_the_default_task(kind):
    task = TASKS[kind]()
    for table in ({"kind": kind}, {"kind": task.kind, **task.to_dict()}):
        assert task_digest(build_task(parse_task(table))) == task_digest(task)


@pytest.mark.parametrize(
    "table", [{"n_chains": 3}, {"kind": "mess3", "x": [0.1, 0.2]}, {"kind": "own:Ring", "n": 2}]
)
def test_a_table_can_be_sent_to_a_worker(table):
    spec = parse_task(table)
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_every_built_in_task_has_a_table_and_its_arrays_may_be_files():
    assert set(BUILT_IN) <= set(specs_by_kind())
    assert {"matrices", "processes", "prior", "initial", "ood", "weights", "urns"} == array_keys()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"n_states": 1}, "task.n_states can't be 1: it should be greater than or equal to 2"),
        ({"token_ids": [-1, 0]}, "task.token_ids can't be -1"),
        ({"kind": "dyck", "noise": "loud"}, "task.noise can't be 'loud'"),
        ({"kind": "hmm"}, "task.processes is missing"),
        ({"kind": "mess3", "processes": []}, "task.processes is not a setting"),
    ],
)
def test_the_signature_checks_the_table(table, message):
    with pytest.raises(ml.MixlensError, match=message):
        parse_task(table)
