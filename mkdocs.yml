site_name: natgrad
theme: readthedocs
hooks: [.ci/manual.py]
nav:
  - README.md
  - docs/tutorial.md
  - The Fisher: [docs/fisher.md, docs/models.md, docs/objectives.md, docs/operators.md, docs/conventions.md]
  - Step: [docs/optimizer.md, docs/kfac.md, docs/integrations.md]
  - Remember: [docs/ewc.md, docs/fisher-ridge.md, docs/merging.md]
  - The runner:
      - docs/runner.md
      - docs/data.md
      - docs/methods.md
      - docs/strategies.md
      - docs/networks.md
      - docs/backbones.md
      - docs/reports.md
  - Quantify: [docs/inference.md, docs/laplace.md, docs/calibration.md, docs/influence.md]
  - More uses: [docs/recipes.md, docs/devices.md]
  - Results:
      - results/README.md
      - results/fisher/README.md
      - results/optimizers/README.md
      - docs/benchmarks-optimizer.md
      - results/continual/README.md
      - results/inference/README.md
  - Reference:
      - docs/api.md
      - docs/limits.md
      - docs/comparison.md
      - docs/formats.md
      - docs/architecture.md
      - docs/tracing.md
      - CONTRIBUTING.md
      - CHANGELOG.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: source
