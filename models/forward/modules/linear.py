"""A module's linear layers and norms as plain tensors, however it stores them."""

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


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in, out]`."""
    return type(module).__module__ == "transformers.pytorch_utils"


@torch.inference_mode(False)
@torch.no_grad()
def affine(
    module: nn.Module, width: int, dtype: torch.dtype
) -> tuple[Float[Tensor, "width out"], Float[Tensor, "out"]]:
    """W and b such that `module(x)` is `x @ W + b`."""
    weight, bias = (module._parameters.get(name) for name in ("weight", "bias"))
    if weight is not None and (type(module) is nn.Linear or is_conv1d(module)):
        W = (weight if is_conv1d(module) else weight.T).detach().to(dtype)
        return W, torch.zeros_like(W[0]) if bias is None else bias.detach().to(dtype)
    eye = torch.eye(width + 1, width, dtype=dtype, device=next(module.parameters()).device)
    with running(module) as stack:
        hooks.without_hooks(stack, module)  # this may be asked for in the middle of a pass
        rows = module(_ABOVE_BIAS * eye[None])[0]
    return (rows[:-1] - rows[-1]) / _ABOVE_BIAS, rows[-1]


@torch.inference_mode(False)
@torch.no_grad()
def norm_of(module: nn.Module, like: Float[Tensor, "d_model"]) -> SimpleNamespace:
    """The gain `w`, bias `b` and `eps` of a LayerNorm or an RMSNorm, and whether it `centres`."""
    signs = 1 - 2 * (torch.arange(len(like), device=like.device) % 2).float()
    unit = (signs - signs.mean()) / signs.std(correction=0)
    other = torch.arange(len(like), device=like.device).sin() + 0.5
    inputs = torch.stack([0 * unit, _LARGE * unit, _SMALL * unit, _LARGE + 0 * unit, other])
    with running(module) as stack:
        hooks.without_hooks(stack, module)
        b, large, small, constant, expected = module(inputs[None].to(like.dtype))[0].float()
    shrunk = float((small - b).norm() / (large - b).norm())
    centres = bool((constant - b).norm() < 0.5 * (large - b).norm())
    eps = _SMALL**2 * (max(shrunk, 1e-9) ** -2 - 1)
    norm = SimpleNamespace(w=(large - b) / unit, b=b, eps=max(eps, 0), centres=centres)
    if not _agree(_normalised(norm, other), expected, like.dtype):
        raise MixlensError(
            f"this needs norms that are a LayerNorm or an RMSNorm, and a {type(module).__name__} is "
            "neither: patch or knock out whole parts instead"
        )
    return norm


def _normalised(norm: SimpleNamespace, stream: Float[Tensor, "*shape d_model"]) -> Tensor:
    if norm.centres:
        stream = stream - stream.mean(dim=-1, keepdim=True)
    scale = (stream.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt()
    return torch.addcmul(norm.b, stream / scale, norm.w)


def _agree(rebuilt: Tensor, own: Tensor, dtype: torch.dtype) -> bool:
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps) * own.abs().max()
    return rebuilt.shape == own.shape and bool((rebuilt - own).abs().max() <= tolerance)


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
    probe = Probe(model, layout.tokens, layout.options)
    last = model.get_submodule(str(layout.layers[-1].block))
    logits = probe.logits(
        prepare=lambda stack: hooks.on_output(stack, last, hooks.keeping(streams))
    )
    stream, norm = torch.as_tensor(probe.by_position(streams[0])).float(), None
    W_U, b_U = affine(model.get_submodule(layout.unembed), cfg.d_model, cfg.dtype)
    if layout.final_norm is not None:
        norm = norm_of(model.get_submodule(layout.final_norm), streams[0][0, 0])
        stream = _normalised(norm, stream)
    with probe.trial():
        rebuilt = stream.to(W_U.device).to(W_U.dtype) @ W_U + b_U
    if not _agree(rebuilt, logits.float(), cfg.dtype):
        raise refusal
    return Unembedding(norm, W_U, b_U)
