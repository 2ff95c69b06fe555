site_name: fieldwise
site_description: Factorization machines from a raw table to one model file
site_dir: build/manual
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks:
  - docs/_site/hooks.py
exclude_docs: _site/
watch:
  - src

theme:
  name: material
  font: false  # so that a page loads nothing from other hosts
  features: [navigation.footer, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css:
  - manual.css
extra_javascript:
  - manual.js
extra:
  generator: false

markdown_extensions:
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'

nav:
  - Get started:
      - Overview: README.md
      - start.md
      - installing.md
      - migrating.md
      - upgrading.md
  - Guides:
      - models.md
      - training.md
      - columns.md
      - Other targets: losses.md
      - Stopping and callbacks: stopping.md
      - deep.md
      - bayesian.md
      - recommending.md
      - comparing.md
      - explaining.md
      - releasing.md
      - serving.md
      - exporting.md
      - distributed.md
  - Reference:
      - reference/python.md
      # docs/_site/hooks.py makes these six from the docstrings.
      - reference/estimators.md
      - reference/parameters.md
      - reference/methods.md
      - reference/attributes.md
      - reference/kinds.md
      - reference/functions.md
      - reference/commands.md
      - reference/input.md
      - reference/cells.md
      - reference/metrics.md
      - reference/http.md
      - reference/model-file.md
  - How it works:
      - internals/search.md
      - internals/gradient-solvers.md
      - internals/gibbs.md
      - internals/networks.md
      - internals/rankers.md
      - internals/ray.md
  - Figures:
      - accuracy.md
      - performance.md
