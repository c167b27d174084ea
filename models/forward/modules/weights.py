"""A module's weights by part: what its heads read, how they score, and whose each parameter is."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mixlens.errors import MixlensError
from mixlens.models.forward.backend import HeadInputs, PartKey, Site, StopPass, stopping
from mixlens.models.forward.modules import hooks
from mixlens.models.forward.modules.hooks import Attentions
from mixlens.models.forward.modules.inputs import Columns, Inputs
from mixlens.models.forward.modules.layout import Layout, text_config
from mixlens.models.forward.modules.linear import affine, is_conv1d, norm_of
from mixlens.models.forward.modules.probing import Probe, close, logits_of
from mixlens.models.forward.modules.wrapping import unwrapped

_MEASURE = "measure its heads on prompts with attention_maps and logit_attribution"
# Made-up queries and values are so large that any clipping shows, and scores so that a cap does.
_LARGE, _SCORE = 32.0, 5.0
_PATTERN_FLOATS = 2**24


def _columns(inputs: Inputs, layer: int) -> dict[str, Columns]:
    sites = {"Q": Site("q_input", layer), "K": Site("k_input", layer), "V": Site("v_input", layer)}
    if inputs.reason:
        raise MixlensError(f"this needs the weights of each head, but {inputs.reason}: {_MEASURE}")
    return {letter: inputs.columns[site] for letter, site in sites.items()}


def position(model: nn.Module, layout: Layout, place: int) -> Float[Tensor, "d_model"]:
    """The stream before the first layer, with zeros for the embedding of the token."""
    tokens, streams = layout.tokens[:1, :1].repeat(1, place + 1), list[Tensor]()

    def prepare(stack: ExitStack) -> None:
        hooks.on_output(stack, model.get_submodule(str(layout.embedding)), torch.zeros_like)
        hooks.on_input(stack, model.get_submodule(str(layout.layers[0].block)), stopping(streams))

    with suppress(StopPass):
        Probe(model, tokens, layout.options).logits(prepare=prepare)
    return streams[0].flatten(0, 1)[place]


def head_inputs(model: nn.Module, layout: Layout, inputs: Inputs, layer: int) -> HeadInputs:
    cfg, name, W, b = layout.shape, layout.readers[layer].norm, {}, {}
    for letter, (projection, index) in _columns(inputs, layer).items():
        weight, bias = affine(model.get_submodule(projection), cfg.d_model, cfg.dtype)
        index = index.repeat_interleave(layout.layers[layer].n_heads // len(index), dim=0)
        W[letter], b[letter] = weight[:, index].movedim(1, 0), bias[index]
    norm = None if name is None else norm_of(model.get_submodule(name), W["Q"][0, :, 0])
    return HeadInputs(norm, W, b)


@torch.inference_mode(False)
def score_matrices(
    model: nn.Module, layout: Layout, inputs: Inputs, layer: int, offsets: Sequence[int]
) -> Float[Tensor, "offset d_head d_head"]:
    """Row i of M is the gradient of the score with respect to the key, for the query e_i.

    That needs no table of the ways to turn and scale queries and keys. It is measured on the
    shortest prompts that have these offsets, and then checked on random queries, keys and values.
    """
    if layout.by_length:
        raise MixlensError(f"this model's rotary frequencies change with the length: {_MEASURE}")
    query, d_head = max(1, *offsets), layout.layers[layer].d_head
    length, keys = query + 1 - min(0, *offsets), [query - offset for offset in offsets]
    attend = partial(_first_head, model, layout, _columns(inputs, layer), layer)
    per_pass, rows = max(1, _PATTERN_FLOATS // (layout.shape.n_heads * length**2)), []
    for queries in (_LARGE * torch.eye(d_head)).split(per_pass):
        k = torch.zeros(len(queries), length, d_head, requires_grad=True)
        with torch.enable_grad():
            pattern = attend(queries[:, None].expand_as(k), k, k.detach())[0][:, query]
            seen = pattern[0] > 0
            # With factors that sum to 0, logarithms of the pattern add up as the scores do.
            factors = seen.float()
            factors[query] -= seen.sum()
            [gradient] = torch.autograd.grad((pattern[:, seen].log() * factors[seen]).sum(), k)
        rows.append(gradient / _LARGE / factors.where(seen, 1)[:, None])
    matrices = torch.cat(rows).movedim(1, 0)

    q, k, v = torch.randn(3, 4, length, d_head, generator=torch.Generator().manual_seed(0))
    q, k, v = _LARGE * q, _SCORE / _LARGE / matrices[query].norm() * k, _LARGE * v
    pattern, z = attend(q, k, v)
    scores = torch.einsum("bi,kij,bkj->bk", q[:, query], matrices, k)[:, seen]
    own = pattern[:, query, seen].log()
    coarse = torch.bfloat16 if layout.shape.dtype == torch.bfloat16 else torch.float16
    bilinear = close(scores.log_softmax(dim=1), own.log_softmax(dim=1), coarse)
    if not (bilinear and close(pattern @ v, z, coarse)):
        raise MixlensError(
            f"the heads of layer {layer} aren't linear in their queries, keys and values, as with a "
            f"norm or a cap on those, or with ALiBi: {_MEASURE}"
        )
    if not seen[keys].all():
        window = int(seen[: query + 1].sum())
        raise MixlensError(f"the heads of layer {layer} see offsets below {window}: use those")
    return matrices[keys]


def _first_head(
    model: nn.Module,
    layout: Layout,
    columns: dict[str, Columns],
    layer: int,
    *qkv: Float[Tensor, "batch pos d_head"],
) -> tuple[Float[Tensor, "batch query key"], Float[Tensor, "batch pos d_head"]]:
    """The pattern and the output of a layer's first head, given its queries, keys and values."""
    cfg, (rows, length, d_head), trial = layout.shape, qkv[0].shape, layout.tokens
    tokens = trial[:1, :1].expand(rows, length, *trial.shape[2:])
    patterns, outputs = list[Tensor](), list[Tensor]()
    stream = torch.zeros(rows, length, cfg.d_model, dtype=cfg.dtype, device=trial.device)

    def put(index: Int[Tensor, "d_head"], new: Tensor, output: Tensor) -> Tensor:
        new, whole = new.to(output.dtype).to(output.device), output.reshape(rows, length, -1)
        return whole.index_copy(2, index.to(output.device), new).reshape(output.shape)

    gradients = torch.is_grad_enabled()
    with Probe(model, tokens, layout.options).trial() as stack, torch.set_grad_enabled(gradients):
        hooks.with_frozen_weights(stack, model.modules())
        for name in (str(earlier.block) for earlier in layout.layers[:layer]):
            hooks.skip(stack, model.get_submodule(name), layout.returns[name], stream.clone)
        for (name, index), new in zip(columns.values(), qkv, strict=True):
            hooks.on_output(stack, model.get_submodule(name), partial(put, index[0], new))
        hooks.on_input(
            stack, model.get_submodule(str(layout.layers[layer].heads)), stopping(outputs)
        )
        stack.enter_context(Attentions([], rows, length)).edit = hooks.keeping(patterns)
        with suppress(StopPass):
            logits_of(model, tokens, layout.options)
    z = outputs[0].reshape(rows, length, -1)[..., :d_head]
    return patterns[-1][:, 0, :, :length].cpu().float(), z.cpu().float()


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """Under the names that the layout has for their modules. A bridge's own names are others."""
    return {
        name: weight
        for prefix, module in model.named_modules()
        for name, weight in nn.Module.named_parameters(module, prefix, recurse=False)
    }


@torch.inference_mode(False)
def with_parameters(model: nn.Module, changed: Mapping[str, Tensor]) -> nn.Module:
    """A copy, in which each changed weight is a parameter of its own even if it was tied."""
    tokenizers = (getattr(each, "tokenizer", None) for each in (model, unwrapped(model)))
    result: nn.Module = copy.deepcopy(model, {id(tokenizer): tokenizer for tokenizer in tokenizers})
    module = unwrapped(result)
    n_distinct = len(list(module.parameters()))
    for name, value in changed.items():
        owner, _, own = name.rpartition(".")
        new = nn.Parameter(value, module.get_parameter(name).requires_grad)
        module.get_submodule(owner).register_parameter(own, new)
    if len(list(module.parameters())) > n_distinct and (config := text_config(module)):
        config.tie_word_embeddings = False  # or else saving it would drop one of the two
    return result


def weights_of(
    model: nn.Module, layout: Layout, inputs: Inputs, parts: Collection[PartKey]
) -> dict[str, Any]:
    """As `Backend.weights_of`. Whose a parameter is follows from when its module runs."""
    if layout.no_stream:
        raise MixlensError(f"this needs the weights of each layer, but {layout.no_stream}")
    indices: dict[str, Any] = {}
    for name in parameters(model):
        owners, certain = _owners(layout, name)
        if owners <= set(parts) and (certain or "embed" not in owners):
            indices[name] = slice(None)
        elif not certain and not owners.isdisjoint(parts):
            raise MixlensError(
                f"it isn't clear which part {name} belongs to: name only layers, and each of them "
                'whole, as in "1.* mlp1"'
            )
    for number, layer in enumerate(layout.layers):
        heads = [head for head in range(layer.n_heads) if (number, head) in parts]
        if 0 < len(heads) < layer.n_heads:
            indices |= _of_heads(model, layout, inputs, number, heads)
    return indices


def _owners(layout: Layout, parameter: str) -> tuple[set[PartKey], bool]:
    """The parts that share a parameter, and whether that is certain or only those that might."""
    around = [parameter[:end] for end, letter in enumerate(parameter) if letter == "."]
    # An expert that no token of the trial went to has the times of the module around it.
    ran = [name for name in around if name in layout.times]
    start, end = layout.times[ran[-1]] if ran else (0, torch.inf)
    blocks = [str(layer.block) for layer in layout.layers]
    number = next((number for number, block in enumerate(blocks) if block in around), None)
    if number is None:
        if end < layout.times[blocks[0]][0]:
            return {"embed"}, True
        if start > layout.times[blocks[-1]][1]:
            return {"unembed"}, True
        return {"embed", "unembed"}, False
    layer, readers = layout.layers[number], layout.readers[number]
    heads: set[PartKey] = {(number, head) for head in range(layer.n_heads)}
    mlp: set[PartKey] = {(number, None)} if layer.mlp_out else set()
    if readers.norm in around:
        return heads | mlp if readers.shared_norm else heads, True
    if layer.mlp in around or readers.mlp in around:
        return mlp, True
    if layer.attn_out and ran[-1] != layer.block:
        writers = {layer.attn_out: heads} | ({layer.mlp_out: mlp} if layer.mlp_out else {})
        if later := [name for name in writers if start < layout.times[name][1]]:
            return writers[min(later, key=layout.times.__getitem__)], True
    return heads | mlp, False


def _of_heads(
    model: nn.Module, layout: Layout, inputs: Inputs, number: int, heads: list[int]
) -> dict[str, Any]:
    """The rows and columns of some of a layer's heads in its projections."""
    layer, chosen = layout.layers[number], dict[str, list[int]]()
    for projection, index in _projections(model, layout, inputs, number):
        size = layer.n_heads // len(index)
        for group, own in enumerate(index.tolist()):
            if set(range(group * size, (group + 1) * size)) <= set(heads):
                chosen.setdefault(projection, []).extend(own)
    indices: dict[str, Any] = {}
    for name, columns in chosen.items():
        module = _plain_linear(model, name)
        indices[f"{name}.weight"] = (slice(None), columns) if is_conv1d(module) else columns
        if module.bias is not None:
            indices[f"{name}.bias"] = columns
    z = torch.arange(layer.n_heads * layer.d_head).view(layer.n_heads, -1)[heads].flatten().tolist()
    by_row = is_conv1d(_plain_linear(model, str(layer.heads)))
    return indices | {f"{layer.heads}.weight": z if by_row else (slice(None), z)}


def _projections(
    model: nn.Module, layout: Layout, inputs: Inputs, number: int
) -> Iterator[Columns]:
    """Separate projections of Hugging Face's have their heads in order, whatever norm follows."""
    projections = layout.readers[number].projections
    if len(projections) == 3 and text_config(model) is not None:
        for name, width in projections:
            yield Columns(name, torch.arange(width).view(-1, layout.layers[number].d_head))
    elif reason := inputs.reason:
        raise MixlensError(f'single heads have no known weights, since {reason}: name "{number}.*"')
    else:
        yield from _columns(inputs, number).values()


def _plain_linear(model: nn.Module, name: str) -> nn.Module:
    module = model.get_submodule(name)
    weight = module._parameters.get("weight")
    unquantised = weight is not None and weight.is_floating_point() and weight.element_size() > 1
    if not (unquantised and (isinstance(module, nn.Linear) or is_conv1d(module))):
        raise MixlensError(
            f"{name} isn't a plain linear layer, so its weights can't be split by head: name all "
            "heads of its layer, or merge its adapter"
        )
    return module
