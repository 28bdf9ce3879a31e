site_name: vitpe-interp
site_description: Mechanistic interpretability of position in Vision Transformers
strict: true
use_directory_urls: false # so that the built site opens from a folder

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light theme }

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Start:
      - report.md
      - models.md
      - data.md
      - transformerlens.md
  - Inspect:
      - hooks.md
      - cache.md
      - attention.md
  - Intervene:
      - interventions.md
      - shifts.md
      - sweeps.md
  - Measure:
      - metrics.md
      - probes.md
      - components.md
      - heads.md
      - comparing.md
      - figures.md
  - Explain:
      - circuits.md
      - qk.md
      - weights.md
      - units.md
      - autoencoders.md
      - artifacts.md
  - Repair: repair.md
  - Train and compare:
      - schemes.md
      - training.md
      - studies.md
  - Results:
      - atlas.md
      - findings.md
      - worked-finding.md
      - performance.md
  - Under the hood:
      - scale.md
      - extending.md
      - architecture.md
  - API reference:
      - Models and caches: api/models.md
      - Images: api/images.md
      - Interventions: api/interventions.md
      - Metrics: api/metrics.md
      - Measurements, sweeps and circuits: api/analysis.md
      - Neurons and artifacts: api/units.md
      - Training and studies: api/training.md
      - Figures and viewers: api/figures.md
