"""From a model and data to an operator."""
