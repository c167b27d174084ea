"""A decomposition keeps its large arrays on the device."""

import numpy as np
import pytest
import torch
import xarray as xr
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import mixlens as ml
from mixlens.interp.analyses.decomposition import Decomposer

aten = torch.ops.aten
TASK = ml.MarkovMixture(4, 3, length=40)


class Remote(torch.Tensor):
    """Claims to be on the meta device, but has values."""

    def __new__(cls, values):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=values.dtype, device="meta"
        )
        remote.held = values
        return remote

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("used outside SecondDevice")


class SecondDevice(TorchDispatchMode):
    """As on CUDA, only copies, indices and single numbers may come from the other device."""

    largest_to_host = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        assert all(isinstance(x, Remote) or x.is_cpu for x in tensors), function
        remote = any(isinstance(x, Remote) for x in tensors)
        if function.overloadpacket in (aten.index, aten.index_put_):
            tensors = [x for x in (args[0], *args[2:]) if torch.is_tensor(x)]
        if remote and function is not aten.copy_.default:
            assert all(isinstance(x, Remote) or x.ndim == 0 for x in tensors), function
        if kwargs.get("device") is not None:
            if remote and kwargs["device"].type == "cpu":
                self.largest_to_host = max(self.largest_to_host, args[0].numel())
            remote, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        args, kwargs = tree_map(lambda x: x.held if isinstance(x, Remote) else x, (args, kwargs))
        out = function(*args, **kwargs)
        return tree_map(lambda x: Remote(x) if remote and torch.is_tensor(x) else x, out)


def predictor(tokens):
    return 0.7 * TASK.mechanisms()["BICL"](tokens) + 0.3 * TASK.bayes(tokens)


@pytest.mark.parametrize("scale", ["fixed", "free"])
def test_only_sums_over_positions_reach_the_host(scale):
    options = {"space": "both", "scale": scale, "n_sequences": 20}
    expected = Decomposer(TASK, **options)(predictor)
    with SecondDevice() as device:
        decomposer = Decomposer(TASK, None, "meta", **options)
        result = decomposer(predictor)
    assert isinstance(decomposer.fitted.outputs, Remote)
    assert device.largest_to_host <= 20 * 10 * 10  # inner products of mechanisms and placebos
    for name in ("weight", "weight_low", "weight_placebo", "r2", "fit_kl", "ood_kl"):
        np.testing.assert_allclose(result[name], expected[name], atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("analyse", [ml.decompose, ml.kl_by_context, ml.decompose_by_context])
def test_a_gpu_gives_the_results_of_the_cpu(analyse, tmp_path):
    run = ml.train(TASK, tmp_path, steps=20)
    expected = analyse(run, n_sequences=40)
    with ml.computing(device="cuda"):
        result = analyse(run, n_sequences=40)
    names = [name for name in ("weight", "r2", "fit_kl", "ood_kl", "kl") if name in expected]
    xr.testing.assert_allclose(result[names], expected[names], atol=1e-3)
