site_name: silva-audit
site_dir: build/site
# Plain file names and no highlight.js, so that the built site opens from a folder, offline.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [site.css]
exclude_docs: tools/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
            docstring_options:
              # Several docstrings describe two arguments in one entry.
              warn_unknown_params: false
              warn_missing_types: false
            # These methods are how our own classes work together, and no part of the API.
            filters: ["!^_", "!^(note_defaults|prepare|pools|field|wire)$"]

nav:
  - index.md
  - Learn:
      - tutorial.md
      - concepts.md
  - How to:
      - how-to/python.md
      - how-to/checkpoint.md
      - how-to/own-loop.md
      - how-to/fixed-depth.md
      - how-to/transformers.md
      - how-to/labels.md
      - how-to/repair.md
      - how-to/training.md
      - how-to/sweep.md
      - how-to/ci.md
      - how-to/paper.md
      - how-to/extend.md
  - Reference:
      - cli.md
      - settings.md
      - rules.md
      - files.md
      - report.md
      - models.md
      - solvers.md
      - from-1.2.2.md
  - From the docstrings:
      - api/audit.md
      - api/results.md
      - api/plugins.md
      - api/library.md
      - api/methods.md
      - api/inputs.md
  - Project:
      - reliability.md
      - performance.md
      - architecture.md
