"""The matrices of a module's linear parts, from what they do: they may hold adapters or be quantised."""

from types import SimpleNamespace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mixlens.errors import MixlensError
from mixlens.models.forward.backend import Unembedding
from mixlens.models.forward.modules import hooks
from mixlens.models.forward.modules.layout import Layout
from mixlens.models.forward.modules.probing import Probe, running

_LARGE, _SMALL = 100.0, 1e-3
# In half precision a bias would swamp the weights that a unit input brings out.
_ABOVE_BIAS = 256


@torch.inference_mode(False)
@torch.no_grad()
def affine(
    module: nn.Module, width: int, dtype: torch.dtype
) -> tuple[Float[Tensor, "width out"], Float[Tensor, "out"]]:
    """W and b such that `module(x)` is `x @ W + b`."""
    if type(module) is nn.Linear and "weight" in module._parameters:
        weight = module.weight.detach().T.to(dtype)
        bias = torch.zeros_like(weight[0]) if module.bias is None else module.bias.detach()
        return weight, bias.to(dtype)
    # GPT-2's linear layer.
    if type(module).__module__ == "transformers.pytorch_utils" and "weight" in module._parameters:
        weight, bias = (
            module.get_parameter(name).detach().to(dtype) for name in ("weight", "bias")
        )
        return weight, bias
    eye = torch.eye(width + 1, width, dtype=dtype, device=next(module.parameters()).device)
    with running(module) as stack:
        hooks.without_hooks(stack, module)  # this may be asked for in the middle of a pass
        rows = module(_ABOVE_BIAS * eye[None])[0]
    return (rows[:-1] - rows[-1]) / _ABOVE_BIAS, rows[-1]


def _norm(module: nn.Module, like: Float[Tensor, "d_model"]) -> SimpleNamespace:
    """The gain, bias and epsilon of a LayerNorm or an RMSNorm, however it stores them."""
    signs = 1 - 2 * (torch.arange(len(like), device=like.device) % 2).float()
    unit = (signs - signs.mean()) / signs.std(correction=0)
    inputs = torch.stack([0 * unit, _LARGE * unit, _SMALL * unit, _LARGE + 0 * unit])
    b, large, small, constant = module(inputs[None].to(like))[0].float()
    shrunk = float((small - b).norm() / (large - b).norm())
    centres = bool((constant - b).norm() < 0.5 * (large - b).norm())
    eps = _SMALL**2 * (max(shrunk, 1e-9) ** -2 - 1)
    return SimpleNamespace(w=(large - b) / unit, b=b, eps=max(eps, 0), centres=centres)


@torch.inference_mode(False)
def unembedding(model: nn.Module, layout: Layout) -> Unembedding:
    """Checked against the model's own logits on the trial's prompts."""
    cfg, streams = layout.shape, list[Tensor]()
    refusal = MixlensError(
        "this needs logits that are a norm and a linear layer of the residual stream, and this "
        "model's aren't, perhaps by a cap or a scale: patch or knock out whole parts instead"
    )
    if layout.no_stream or layout.unembed is None:
        raise refusal
    probe, last = Probe(model, layout.tokens, layout.options), str(layout.layers[-1].block)
    logits = probe.logits(
        prepare=lambda stack: hooks.on_output(
            stack, model.get_submodule(last), hooks.keeping(streams)
        )
    ).float()
    stream, norm = torch.as_tensor(probe.by_position(streams[0])).float(), None
    with probe.trial():
        W_U, b_U = affine(model.get_submodule(layout.unembed), cfg.d_model, cfg.dtype)
        if layout.final_norm is not None:
            norm = _norm(model.get_submodule(layout.final_norm), streams[0][0, 0])
            stream = stream - norm.centres * stream.mean(dim=-1, keepdim=True)
            stream = stream * (stream.square().mean(dim=-1, keepdim=True) + norm.eps).rsqrt()
            stream = stream * norm.w + norm.b
    rebuilt, tolerance = stream.to(W_U) @ W_U + b_U, max(1e-4, 4 * torch.finfo(cfg.dtype).eps)
    if (
        rebuilt.shape != logits.shape
        or (rebuilt - logits).abs().max() > tolerance * logits.abs().max()
    ):
        raise refusal
    return Unembedding(norm, W_U, b_U)
