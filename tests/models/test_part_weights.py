from types import SimpleNamespace

import mixlens as ml
from mixlens.models.during import part_weights
from mixlens.models.lens import parameters_of


def test_each_weight_belongs_to_one_group_of_parts():
    model = ml.build_model(
        ml.MarkovMixture(), {"n_heads": 2, "positional_embedding_type": "learned"}
    )
    names = list(parameters_of(model))
    groups = [{"embed"}, {"unembed"}, {(0, None)}, {(1, None)}, {(0, 0), (0, 1)}, {(1, 0), (1, 1)}]
    taken = [name for group in groups for name in part_weights(group, names, model.cfg)]
    assert sorted(taken) == sorted(names)
    own = ["W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V"]
    assert part_weights({(1, 1)}, names, model.cfg) == {f"blocks.1.attn.{n}": [1] for n in own}


def test_a_shared_key_goes_only_with_its_whole_group():
    cfg = SimpleNamespace(n_heads=4, n_key_value_heads=2)
    names = ["blocks.0.attn._W_K", "blocks.0.attn.W_Q"]
    indices = part_weights({(0, 1), (0, 2), (0, 3)}, names, cfg)
    assert indices == dict(zip(names, [[1], [1, 2, 3]], strict=True))
