site_name: nuq_observers
site_dir: build/site
use_directory_urls: false  # So that the site also works when it is opened from the disk.
theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code at build time, so reading needs no network.
  navigation_depth: 2
extra_css:
  - style.css
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            line_length: 100
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Start:
      - install.md
      - concepts.md
      - choosing.md
      - migrating.md
  - Quantize:
      - ptq.md
      - language-models.md
      - command.md
  - Train:
      - training.md
      - recipes.md
      - torch-ao.md
      - distributed.md
      - compression.md
      - block-floating-point.md
  - Diagnose:
      - diagnosis.md
  - Ship:
      - export.md
      - gguf.md
      - integer.md
  - Reference:
      - arithmetic.md
      - format.md
      - benchmarks.md
      - upgrading.md
      - architecture.md
  - API:
      - Overview: api.md
      - reference/models.md
      - reference/observers.md
      - reference/tensors.md
      - reference/torch-ao.md
      - reference/language-models.md
      - reference/integer.md
      - reference/plot.md
      - reference/compress.md
      - reference/bfp.md
      - reference/compat.md
