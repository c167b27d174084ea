"""The prompts that an analysis runs on, from its argument `data`."""

from collections.abc import Callable
from typing import Any

from mixlens.interp.inputs.batches import Data, as_batch, describe_data
from mixlens.interp.inputs.text import language_if, tokenised
from mixlens.interp.lifting.lift import Source, task_or_default
from mixlens.tasks.task import Batch, Task


def load_prompts(
    data: Data | None,
    predictor: Source,
    own: Task | None,
    sample: Callable[[Task], Batch] | None = None,
    **options: Any,
) -> tuple[Batch, dict[str, Any]]:
    """The prompts as a batch, and the settings that a result records of them.

    Text is tokenised, and without `data` the run's `own` task is used. `sample` draws a task's
    prompts in place of its method `sample`. The `options` are those of `as_batch`.
    """
    source = task_or_default(tokenised(data, predictor), own, "data")
    task = source if isinstance(source, Task) else own
    prompts = sample(source) if sample and isinstance(source, Task) else source
    language = language_if(predictor, *map(options.get, ("labels", "pad_token", "bos")))
    batch = as_batch(prompts, task=task, language=language, **options)
    return batch, {"data": describe_data(source, batch)}
