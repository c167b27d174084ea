"""The one place that decides how a model is run."""

from typing import Any

from mixlens.errors import MixlensError
from mixlens.models.forward.backend import Backend
from mixlens.models.forward.hooked import LensBackend
from mixlens.models.forward.modules.backend import ModuleBackend
from mixlens.models.forward.modules.wrapping import Wrapped, before_compiling, needs_no_wrap
from mixlens.models.lens import is_transformer


def backend_for(model: Any) -> Backend:
    """The back end of a model. For any other predictor, a `MixlensError` says why it has none."""
    model = before_compiling(model)
    if is_transformer(model):
        return LensBackend(model)
    if isinstance(model, Wrapped) or needs_no_wrap(model):
        return ModuleBackend(model)
    raise MixlensError(
        f"this needs the heads of a TransformerLens model, not a {type(model).__name__}: a Hugging "
        "Face model works too, and so does any torch module after mixlens.wrap"
    )
