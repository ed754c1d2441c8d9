site_name: freeformer_forecast
site_dir: build/site
theme:
  name: readthedocs
  # Code is coloured at build time, so the site loads nothing from elsewhere.
  highlightjs: false
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/

nav:
  - Home: index.md
  - Guides:
      - demand.md
      - load.md
      - sensors.md
  - Using it:
      - darts.md
      - sktime.md
      - data.md
      - uncertainty.md
      - explanations.md
      - attention.md
      - production.md
  - Measurements:
      - benchmarks.md
      - speed.md
  - Reference:
      - method.md
      - model-card.md
      - reference.md
      - api.md
      - development.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py]
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            members_order: source
            filters: ["!^_"]
