"""The experiments on fine-tuning. results/finetuning/README.md has their commands."""
