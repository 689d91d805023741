"""Reference solutions of the two equations that have none in closed form, on a grid of times and places."""

import numpy as np
import scipy

BURGERS_VISCOSITY = 0.01 / np.pi
ALLEN_CAHN_DIFFUSION = 1e-4


def burgers(times: np.ndarray, x: np.ndarray) -> np.ndarray:
    """By Cole and Hopf, u is a mean of −sin πy under the weight exp(−cos(πy)/2πν − (x − y)²/4νt).

    The integrand is smooth and vanishes at both ends, so the trapezoid rule is exact but for rounding.
    """
    z, rows = np.linspace(-16, 16, 641), []
    for t in times:
        y = x[:, None] - np.sqrt(4 * BURGERS_VISCOSITY * t) * z
        weights = scipy.special.softmax(-np.cos(np.pi * y) / (2 * np.pi * BURGERS_VISCOSITY) - z**2, axis=1)
        rows.append(-(weights * np.sin(np.pi * y)).sum(1))
    return np.array(rows)


def allen_cahn(intervals: int, places: int, *, modes: int = 2**14, substeps: int = 20) -> np.ndarray:
    """u at the times 0, 1/intervals, …, 1 and at `places` points from −1 on, by a Fourier method.

    Diffusion and reaction each have an exact flow. Strang's splitting alternates them, and Richardson's
    extrapolation removes its error of second order. The start has a kink at ±1, which needs the many modes.
    """
    x, waves = np.linspace(-1, 1, modes, endpoint=False), np.pi * np.arange(modes // 2 + 1)

    def split(steps: int) -> np.ndarray:
        dt, u = 1 / (intervals * steps), x**2 * np.cos(np.pi * x)
        diffusion, decay, rows = np.exp(-ALLEN_CAHN_DIFFUSION * waves**2 * dt), np.exp(-5 * dt), [u]

        def react(u: np.ndarray) -> np.ndarray:  # for half a step
            return u / np.sqrt(decay + (1 - decay) * u**2)

        for _ in range(intervals):
            for _ in range(steps):
                u = react(np.fft.irfft(diffusion * np.fft.rfft(react(u))))
            rows.append(u)
        return np.array(rows)[:, :: modes // places]

    return (4 * split(2 * substeps) - split(substeps)) / 3
