"""A checkpoint of any version, as today's state."""

import dataclasses
from pathlib import Path

import jax

from natgrad.continual.checkpoints import is_of_version_1, load_checkpoint
from natgrad.continual.records import Run
from natgrad.continual.strategies.base import CurrentTask, RunState, Strategy
from natgrad.ewc import zero_of_version_1
from natgrad.operators import EigenKronecker, Kronecker

_STRUCTURES = {Kronecker: "kfac", EigenKronecker: "ekfac"}


def resumed(path: Path, first: RunState, strategy: Strategy, task: CurrentTask) -> tuple[int, Run, RunState]:
    """The tasks done, the run and its state. `first` is the run's state before `task`, its first."""
    if not is_of_version_1(path):
        return load_checkpoint(path, first, resizable=len(jax.tree.leaves(first.memory)))
    zeros = first.memory.get("penalty")
    if not (zeros and (structure := _STRUCTURES.get(type(zeros[0].fisher)))):
        return load_checkpoint(path, first)
    # Version 1 gave a sliced, stacked or scaled weight its diagonal, where it now has a Kronecker block.
    batch = next(strategy.batches(first, task, 1))
    old = zero_of_version_1(strategy.learner.model, first.params, batch, structure)
    if old.fisher.blocks == zeros[0].fisher.blocks:  # type: ignore[attr-defined]
        return load_checkpoint(path, first)
    done, run, state = load_checkpoint(path, first.remember(penalty=(old,) * len(zeros)))
    terms = (
        dataclasses.replace(zero.consolidate(term.fisher, term.anchor), strength=term.strength)
        for zero, term in zip(zeros, state.memory["penalty"], strict=True)
    )
    return done, run, state.remember(penalty=tuple(terms))
