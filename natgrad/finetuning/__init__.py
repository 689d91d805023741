"""Fine-tuning within a KL budget."""
