"""Keeping the folders of this machine, and so the user's name, out of text that is saved."""

import os
import re

_ABSOLUTE = re.compile(r"(?<![^\s'\"(\[=])(?:[A-Za-z]:[\\/]|\\\\|/)(?=[^\s/])")
_FOLDERS = re.compile(r"(?:[^\s'\"\\/]+[\\/]+)*")


def without_folders(text: str) -> str:
    """The text with each absolute path cut down to the name of its file or its last folder."""
    for root in reversed(list(_ABSOLUTE.finditer(text))):
        before, path = text[: root.start()], text[root.start() :]
        # A folder's name may hold spaces, and only the disk tells where such a path ends.
        ends = (separator.end() for separator in re.finditer(r"[\\/]+", path))
        known = max((end for end in ends if os.path.isdir(path[:end])), default=len(root[0]))
        text = before + _FOLDERS.sub("", path[known:], count=1)
    return text
