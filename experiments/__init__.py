"""One script for each published result. Run one as `python -m experiments.GROUP.NAME`."""
