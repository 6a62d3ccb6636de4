site_name: curvax
site_description: Matrix-free curvature operators and Gauss-Newton solvers in JAX
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            heading_level: 3
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Choosing a solver: choosing.md
  - Solving:
      - hfngd.md
      - curve-fits.md
      - extending.md
      - training.md
      - optax.md
      - fast-residuals.md
      - scaling.md
      - sggn.md
  - Linear algebra:
      - operators.md
      - row-sketch.md
      - eigensolvers.md
      - spectral-estimates.md
  - Methods:
      - paper.md
      - lemma.md
  - Reference:
      - problems.md
      - benchmarks.md
      - limits.md
      - api.md
