"""Optimizers that use the Fisher, as optax transformations.

`kfac` trains networks with steps of a set size. `natural_gradient` chooses each step's length and damping
from a quadratic model: it joins `directions` or `exact`, `step_size` and `damping` on a `problem`. Both
take their Kronecker factors from `preconditioner`, and check their input in `arguments`. `proximal` adds an
implicit step on a penalty to any other optimizer.
"""
