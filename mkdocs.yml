site_name: lit_prefetch
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
markdown_extensions:
  - pymdownx.superfences
hooks:
  - docs/hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py]
            filters: ["!^_"]
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: true
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Home: README.md
  - Tutorial:
      - docs/tutorial.md
  - How-to:
      - docs/install.md
      - docs/report.md
      - docs/cache.md
      - docs/gpu-decoding.md
      - docs/resume.md
      - docs/datamodule.md
      - docs/data.md
      - docs/storage.md
      - docs/images.md
      - docs/text.md
      - docs/samplers.md
      - docs/distributed.md
      - docs/other-loops.md
      - docs/hydra.md
      - docs/recipes.md
  - Concepts:
      - docs/callback.md
      - docs/fusing.md
      - docs/randomness.md
      - docs/performance.md
      - docs/alternatives.md
  - Reference:
      - docs/api.md
      - docs/config.md
      - CHANGELOG.md
  - For maintainers:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/formats.md
