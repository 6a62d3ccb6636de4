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
  - Training a network:
      - training.md
      - fast-residuals.md
      - optax.md
      - scaling.md
      - problems.md
  - Fitting data:
      - from-scipy.md
      - curve-fits.md
      - sggn.md
  - Building on the operators:
      - curvature.md
      - operators.md
      - row-sketch.md
      - eigensolvers.md
      - spectral-estimates.md
      - extending.md
  - The method:
      - hfngd.md
      - paper.md
      - lemma.md
  - Reference:
      - benchmarks.md
      - limits.md
      - api.md
