site_name: natgrad
theme: readthedocs
hooks: [.ci/manual.py]
nav:
  - README.md
  - docs/fisher.md
  - docs/models.md
  - docs/objectives.md
  - docs/operators.md
  - docs/optimizer.md
  - docs/integrations.md
  - docs/ewc.md
  - docs/runner.md
  - docs/methods.md
  - docs/strategies.md
  - docs/networks.md
  - docs/backbones.md
  - docs/reports.md
  - docs/data.md
  - docs/inference.md
  - docs/calibration.md
  - docs/conventions.md
  - docs/devices.md
  - docs/comparison.md
  - docs/limits.md
  - docs/formats.md
  - docs/architecture.md
  - results/README.md
  - docs/benchmarks-optimizer.md
  - docs/api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: source
