"""TransformerLens's models for tokens that are real vectors. Importing this imports the package.

Each embeds `[batch, pos, d_vocab]` as `tokens @ W_E`. All that follows is TransformerLens's own.
"""

from typing import Any

import transformer_lens
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.lens import has_hooked_transformer


def _embedded(
    model: Any, tokens: Float[Tensor, "batch pos d_vocab"]
) -> Float[Tensor, "batch pos d_model"]:
    width, real = model.cfg.d_vocab, isinstance(tokens, Tensor) and tokens.is_floating_point()
    if not real or tokens.ndim != 3 or tokens.shape[-1] != width:
        given = f"{tokens.dtype} {list(tokens.shape)}" if isinstance(tokens, Tensor) else "text"
        raise MixlensError(f"this model reads real tokens, [batch, pos, {width}], not {given}")
    embedded: Tensor = model.hook_embed(tokens.to(model.W_E) @ model.W_E)
    return embedded


if has_hooked_transformer():

    class RealInputTransformer(transformer_lens.HookedTransformer):  # type: ignore[misc]
        real_input = True

        def input_to_embed(
            self,
            input: Float[Tensor, "batch pos d_vocab"],
            prepend_bos: Any = None,
            padding_side: Any = None,
            attention_mask: Tensor | None = None,
            past_kv_cache: Any = None,
        ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
            embedded = _embedded(self, input)
            if past_kv_cache is not None:
                raise MixlensError(
                    "a model that reads real tokens keeps no cache: give whole prompts"
                )
            tokens = input.to(embedded)
            mask = None if attention_mask is None else attention_mask.to(tokens.device)
            # The positions are read off the shape of integer tokens, which have no further axis.
            places = tokens[..., 0].long()
            residual, positions = self.get_residual(embedded, 0, attention_mask=mask, tokens=places)
            return residual, tokens, positions, mask

else:

    class RealInputBridge(transformer_lens.TransformerBridge):  # type: ignore[misc]
        real_input = True

        def forward(self, input: Tensor, *arguments: Any, **options: Any) -> Any:
            # A bridge takes real numbers for embeddings, or with `start_at_layer` for the stream.
            start = _embedded(self, input) if options.get("start_at_layer") is None else input
            return super().forward(start, *arguments, **options)
