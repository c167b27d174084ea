"""Gives mkdocs a page that lists the public names. mkdocstrings fills it from their docstrings."""

import inspect

import griffe
from mkdocs.structure.files import File

import mixlens

NAMES = {
    "mixlens": [name for name in mixlens.__all__ if not inspect.ismodule(getattr(mixlens, name))],
    "mixlens.circuits": set(mixlens.circuits.__all__) - {"Circuit", "check"},  # listed above
    "mixlens.plots": mixlens.plots.__all__,
    "mixlens.testing": ["check_task"],
}


def on_files(files, config):
    lines = ["# Reference"]
    for module, names in NAMES.items():
        lines.append(f"## {module}")
        lines += [f"::: {module}.{name}" for name in sorted(names, key=str.lower)]
    files.append(File.generated(config, "reference.md", content="\n\n".join(lines)))
    return files


class Examples(griffe.Extension):
    """Shows a docstring's example as code, which griffe does only under the heading "Examples"."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
