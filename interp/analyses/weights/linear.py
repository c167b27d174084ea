"""The linear paths of a transformer. Once its scale is fixed, a normalisation is an affine map."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.interventions.edges import Graph, require_additive
from mixlens.interp.predictors.calling import Caller, Chunk, EditedModel
from mixlens.models.forward.sites import Site
from mixlens.models.forward.stock import is_stock
from mixlens.models.lens import HookedTransformer, is_hooked_transformer
from mixlens.models.precision import full_precision


def centres(norm: Any) -> bool:
    return bool(getattr(norm, "centres", type(norm).__name__.startswith("LayerNorm")))


def norm_scale(norm: Any, stream: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape 1"]:
    """What `norm` divides the stream by: 1 where a model has no normalisation."""
    if not hasattr(norm, "eps"):
        return torch.ones_like(stream[..., :1])
    stream = stream - stream.mean(dim=-1, keepdim=True) if centres(norm) else stream
    scale: Tensor = (stream.square().mean(dim=-1, keepdim=True) + norm.eps).sqrt()
    return scale


def folded(
    norm: Any, weight: Float[Tensor, "*shape d_model out"]
) -> tuple[Float[Tensor, "*shape d_model out"], Float[Tensor, "*shape out"]]:
    """W and b such that `norm(x) @ weight` is `x @ W / norm_scale(norm, x) + b`."""
    bias = norm.b.to(weight) @ weight if hasattr(norm, "b") else torch.zeros_like(weight[..., 0, :])
    weight = norm.w.to(weight)[:, None] * weight if hasattr(norm, "w") else weight
    return weight - weight.mean(dim=-2, keepdim=True) if centres(norm) else weight, bias


def unedited(predictor: Any, what: str) -> HookedTransformer:
    """The model, for an analysis of weights, in which an edit of activations wouldn't show."""
    model = Caller(predictor).backend.model
    if not is_hooked_transformer(model):
        raise MixlensError(
            f"{what} are read from the weights of a HookedTransformer, and this is a "
            f"{type(model).__name__}: open it with load_checkpoint, if it can be converted"
        )
    if isinstance(predictor, EditedModel):
        raise MixlensError(
            f"{what} are read from the weights, which don't show the edit in {predictor!r:.120}: "
            "give the model without it, which is its attribute `model`, or for an intervention of "
            "training the run's `bare()`"
        )
    if not is_stock(model):
        raise MixlensError(
            f"{what} are read from the weights, which don't show this model's hooks or changed "
            "code: remove those first"
        )
    require_additive(model.cfg, what)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise MixlensError("the model's weights hold NaN or infinity")
    return model


@torch.no_grad()
@full_precision()
def direct_terms(
    caller: Caller,
    graph: Graph,
    chunk: Chunk,
    contrasts: Callable[[Tensor], Float[Tensor, "#selected vocab contrast"]],
) -> Float[Tensor, "selected term contrast"]:
    """What goes straight into some weighted sums of the logits, whose weights `contrasts` gives.

    The terms are the graph's sources, each layer's `b_O`, the biases of the final norm and the
    unembedding, and last the total, from the model's own logits. The final norm keeps the scale
    that it has in this pass.
    """
    backend, last = caller.backend, Site("resid_post", graph.cfg.n_layers - 1)
    logits, trace = caller.recorded(chunk, [*graph.writers, last])
    contrast = contrasts(logits)
    total = logits.where(contrast.any(dim=2), 0)[:, None] @ contrast
    resid = trace[last][chunk.select].to(logits.dtype)
    contrast, (norm, W_U, b_U) = contrast.to(resid), backend.unembedding()
    direction, bias = folded(norm, (contrast.mT @ W_U.T.to(resid)).mT)
    terms = resid.new_zeros(len(resid), len(graph.parts) + last.layer + 3, contrast.shape[2])
    for site, rows in graph.writers.items():
        output = trace[site][chunk.select].to(resid)
        if site.kind == "z":
            read = torch.einsum("hed,sdc->shec", backend.W_O(site.layer).to(resid), direction)
            terms[:, rows] = (output[..., None] * read).sum(dim=2)
            terms[:, len(graph.parts) + 1 + site.layer] = (
                backend.b_O(site.layer).to(resid) @ direction
            )
        else:
            terms[:, rows] = output[:, None] @ direction
    terms /= norm_scale(norm, resid)[..., None]
    terms[:, -1] = bias + b_U.to(resid) @ contrast
    return torch.cat([terms.cpu(), total], dim=1)
