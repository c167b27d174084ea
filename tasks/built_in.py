"""What a built-in task declares, so that it can be stored and named in a study file."""

from typing import Any, ClassVar, Self


class BuiltInTask:
    """The base of the tasks that `storage.BUILT_IN` lists.

    The constructor's signature gives the keys, types and defaults of a study's table `[task]`. An
    `ArrayLike` argument may there be a list, or the name of a file of numbers.

    Attributes:
        kind: the task's name in files.
        default_analyses: what a study runs if its file names no analyses.
    """

    kind: ClassVar[str]
    default_analyses: ClassVar[tuple[str, ...]] = ("decomposition", "context")

    def to_dict(self) -> dict[str, Any]:
        """All that defines the task, as JSON."""
        raise NotImplementedError

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The task that `to_dict` described.

        Args:
            data: what `to_dict` returned.
        """
        return cls(**data)
