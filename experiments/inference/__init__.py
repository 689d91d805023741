"""Experiments on maximum likelihood, the Laplace posterior, merging and influence."""
