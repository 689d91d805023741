"""Natural gradient as an optax transformation.

A step has three independent parts. `curvature` or `exact` gives the direction, `step` its length and
momentum, and `damping` the damping. `transform` puts them together.
"""
