# `make docs` builds the manual, and a reference from the docstrings, into site/.
site_name: mixlens
use_directory_urls: false # so that the pages open as files, without a server
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: "*.py*"

nav:
  - Start here: index.md
  - Algorithms: algorithms.md
  - Interventions: interventions.md
  - Circuits: circuits.md
  - Your models and prompts: your-models.md
  - From your loop to your paper: your-loop.md
  - Tasks: tasks.md
  - Studies: studies.md
  - Methods: methods.md
  - Results: results.md
  - Performance: performance.md
  - Formats: formats.md
  - Architecture: architecture.md
  - Reference: reference.md

validation:
  links:
    not_found: info # links to examples/ leave the site; tests/mixlens/test_docs.py checks all links

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:Examples"]
            show_root_heading: true
            heading_level: 3
            show_source: false
            merge_init_into_class: true
            inherited_members: true
            # Leave out private names, and the members of a series that only `lift` uses.
            filters: ["!^_", "!^(read|edit|with_edit|without_edits|describe|cache_key|commit_key)$"]
            docstring_options:
              warn_missing_types: false
