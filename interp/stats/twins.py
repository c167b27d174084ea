"""An array of scores that brings along the same scores from a second experiment."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mixlens.interp.stats.bootstrap import Array

# A longer chain of postponed operations could exceed Python's recursion limit.
_DEEPEST = 32


class Twinned(np.ndarray[Any, Any]):
    """An ordinary array, whose arithmetic is repeated on its `twin` if that is ever asked for.

    A hypothesis computes with scores as it likes, and `Trial.mean` can then still find what the
    result would be under other means or donors. The twin is lost, and None, once the axis of the
    prompts is gone, or in an operation that numpy doesn't let a subclass see, such as `np.array`.
    """

    twin: Callable[[], Array] | None = None
    prompts = 0
    depth = 0

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", None)
        result = _applied(getattr(ufunc, method), *inputs, **options)
        if out is None:
            return result
        for target, part in zip(out, result if len(out) > 1 else [result], strict=True):
            np.copyto(_plain(target), _plain(part), where=_plain(options.get("where", True)))
            if isinstance(target, Twinned):
                target._follow(part)
        return out if len(out) > 1 else out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.copyto, np.put, np.putmask, np.place) or "out" in options:
            return function(*_plain(args), **_plain(options))
        return _applied(function, *args, **options)

    def __getitem__(self, index: Any) -> Any:
        return _applied(lambda array: array[_plain(index)], self)

    def __setitem__(self, index: Any, values: Any) -> None:
        def assigned(array: Array, new: Any) -> Array:
            array = array.copy()
            array[_plain(index)] = new
            return array

        self._follow(_applied(assigned, self, values))
        _plain(self)[_plain(index)] = _plain(values)

    def _follow(self, other: Any) -> None:
        self.twin, self.depth = twin_of(other), getattr(other, "depth", 0)

    def __reduce__(self) -> Any:
        return _plain(self).__reduce__()

    def __repr__(self) -> str:
        return repr(_plain(self))

    @property
    def T(self) -> Any:
        return _applied(np.transpose, self)


def _repeated(name: str) -> Callable[..., Any]:
    return lambda *args, **options: _applied(getattr(np.ndarray, name), *args, **options)


# These methods go through neither of numpy's protocols.
for _name in ("astype", "copy", "flatten", "ravel", "reshape", "squeeze", "swapaxes", "transpose"):
    setattr(Twinned, _name, _repeated(_name))


def twinned(values: Array, twin: Callable[[], Array], prompts: int, depth: int = 0) -> Array:
    array = values.view(Twinned)
    array.twin, array.prompts, array.depth = cache(twin), prompts, depth
    if depth > _DEEPEST:
        array.twin()
        array.depth = 0
    return array


def twin_of(values: Any) -> Callable[[], Array] | None:
    return values.twin if isinstance(values, Twinned) else None


def _mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _mapped(function, item) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        items = [_mapped(function, item) for item in nested]
        return items if isinstance(nested, list) else tuple(items)
    return function(nested)


def _plain(nested: Any) -> Any:
    return _mapped(lambda x: x.view(np.ndarray) if isinstance(x, Twinned) else x, nested)


def _applied(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    result = function(*_plain(args), **_plain(options))
    sources: list[Twinned] = []
    _mapped(lambda x: sources.append(x) if isinstance(x, Twinned) else None, (args, options))
    if not isinstance(result, np.ndarray) or not sources or sources[0].prompts not in result.shape:
        return result
    if any(source.twin is None for source in sources):
        return result

    def postponed(item: Any) -> Callable[[], Any]:
        # Arrays are copied now, since they may be changed before the twin is asked for.
        kept = item.copy() if type(item) is np.ndarray else item
        return twin_of(item) or (lambda: kept)

    later = _mapped(postponed, (args, options))

    def twin() -> Any:
        twin_args, twin_options = _mapped(lambda compute: compute(), later)
        with np.errstate(all="ignore"):
            return function(*twin_args, **twin_options)

    return twinned(result, twin, sources[0].prompts, 1 + max(each.depth for each in sources))
