from types import SimpleNamespace

import pytest
import torch

import mixlens as ml
from mixlens.tasks.capabilities import IndependentDraws, Roles, roles_of


def test_a_task_names_its_roles_in_a_mapping():
    roles = roles_of(SimpleNamespace(roles={"diversity": "n_walks"}))
    assert roles == Roles(diversity=["n_walks"])
    assert roles_of(ml.MarkovMixture(2)) == Roles(["BICL"], ["n_chains", "n"])


@pytest.mark.parametrize("unrelated", [None, ["subject", "verb"], {"subject": 3}])
def test_an_unrelated_attribute_is_left_alone(unrelated):
    assert roles_of(SimpleNamespace(roles=unrelated)) == Roles()


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"generalist": "counting", "diversty": "n"}, "did you mean diversity"),
        ({"generalist": len}, "must be a name"),
    ],
)
def test_bad_roles_are_refused(roles, message):
    with pytest.raises(ml.MixlensError, match=message):
        roles_of(SimpleNamespace(roles=roles))


@pytest.mark.parametrize("task", [ml.CoinMixture(max_flips=5), ml.UrnMixture(2, 2, 5)], ids=repr)
def test_coins_and_urns_draw_from_given_distributions(task):
    assert isinstance(task, IndependentDraws)
    assert task.distributions.shape == task.fresh_distributions(2).shape == (2, 2)
    tokens = task.draws(2, torch.eye(2).double())
    assert tokens.shape == task.draws(2).shape == (2, task.length)
    assert tokens[:, -5:].tolist() == [[token] * 5 for token in task.scored_tokens]
