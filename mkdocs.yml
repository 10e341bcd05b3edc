site_name: nuq_observers
site_dir: build/site
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - choosing.md
  - flows.md
  - language-models.md
  - command.md
  - gguf.md
  - training.md
  - integer.md
  - accuracy.md
  - plots.md
  - compression.md
  - block-floating-point.md
  - api.md
  - format.md
  - benchmarks.md
  - architecture.md
