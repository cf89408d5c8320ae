site_name: sidegrad
site_description: Layer-local objectives for unedited PyTorch models
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/fences.py]
            filters: ["!^_", "!^(extra_repr|[gs]et_extra_state|prepare_local)$"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
exclude_docs: "*.py"
watch: [src]
nav:
  - index.md
  - Tutorials: [tutorials/contrastive.md, tutorials/isolated.md, tutorials/hints.md]
  - Adding a loss:
      [semantics.md, selecting.md, choosing.md, builtins.md, targets.md, shares.md, labels.md, objectives.md]
  - Jobs: [views.md, time_steps.md, segmentation.md, detection.md, compressing.md]
  - Local learning: [isolated.md, local_rules.md, feedback.md, parallel.md, toolkit.md]
  - Training: [audit.md, precision.md, compiling.md, distributed.md, trainers.md, exits.md, saving.md]
  - Look up: [reference.md, api.md, stacks.md, limits.md, kernels.md, benchmarks.md, recipes.md, internals.md]
