site_name: natgrad
theme: readthedocs
hooks: [.ci/manual.py]
nav:
  - README.md
  - docs/tutorial.md
  - Fine-tune: [docs/finetune-command.md, docs/finetuning.md, docs/language-models.md]
  - Learn tasks in sequence:
      - docs/continual.md
      - docs/ewc.md
      - docs/merging.md
      - docs/runner.md
      - docs/data.md
      - docs/methods.md
      - docs/networks.md
      - docs/backbones.md
      - docs/reports.md
      - docs/strategies.md
  - Solve to many digits: [docs/pde.md, docs/optimizer.md]
  - Train: [docs/kfac.md, docs/integrations.md]
  - Estimate a Fisher: [docs/fisher.md, docs/objectives.md, docs/operators.md, docs/models.md, docs/devices.md]
  - Quantify: [docs/inference.md, docs/laplace.md, docs/calibration.md, docs/influence.md]
  - Results:
      - results/README.md
      - results/finetuning/README.md
      - results/fisher/README.md
      - results/optimizers/README.md
      - docs/benchmarks-optimizer.md
      - results/pde/README.md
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
            heading_level: 3
            members_order: source
