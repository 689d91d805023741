"""natgrad against tuned SGD, Adam, Muon and kfac-jax: see docs/benchmarks-optimizer.md."""
