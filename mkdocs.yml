site_name: Feedline
site_dir: build/site
strict: true
theme:
  name: material
  font: false # The site then loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, protocol]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            preload_modules: [feedline_engine, feedline_protocol]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Start:
      - start/tutorial.md
      - start/from-dataloader.md
      - start/from-tf-data.md
  - Guides:
      - guides/pipelines.md
      - guides/files.md
      - guides/images.md
      - guides/detection.md
      - guides/audio-and-video.md
      - guides/language-models.md
      - guides/functions.md
      - guides/distributed.md
      - guides/checkpoints.md
      - guides/caching.md
      - guides/sharing.md
      - guides/frameworks.md
      - guides/pipeline-files.md
      - guides/tuning.md
      - guides/failures.md
      - guides/deployment.md
  - Reference:
      - reference/dataset.md
      - reference/semantics.md
      - reference/iterator.md
      - reference/options.md
      - reference/types.md
      - reference/readers.md
      - reference/tables.md
      - reference/records.md
      - reference/archives-and-urls.md
      - reference/sources.md
      - reference/functions.md
      - reference/ops.md
      - reference/vision.md
      - reference/caching.md
      - reference/distributed.md
      - reference/torch.md
      - reference/pipeline-files.md
      - reference/command-line.md
      - reference/tuning.md
      - reference/reliability.md
      - reference/ray.md
      - reference/deployment.md
  - performance.md
  - Internals:
      - internals/architecture.md
      - internals/glossary.md
      - internals/extending.md
      - internals/protocol.md
      - internals/checkpoint-format.md
      - internals/storage-format.md
