"""Fit the polynomials of the maths library.

    python tools/fit_polynomials.py > src/tensorweld/maths/coefficients.py

Each fit minimizes the greatest weighted error on a dense grid, by Lawson's reweighted least
squares. Doubles solve only for a correction to the residual, which mpmath holds, so the fit is as
precise as it needs to be. The leading coefficients are rounded one at a time, and the others
fitted again to make up for it.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
POINTS = 600
ROUNDED_SINGLY = 4


class Fit(NamedTuple):
    name: str
    identity: str
    low: float
    high: float
    terms: dict[int, int]
    """The number of coefficients for each width of float."""
    target: Callable
    """From the variable, to the value wanted of P and the weight of an error in it."""


def exponential(base):
    return lambda r: ((base**r - 1) / r, r / base**r)


def expm1(r):
    return (mp.expm1(r) - r) / r**2, r**2 / mp.expm1(r)


def odd(function):
    """For function(r) = r + r z P(z), where z = r r."""

    def target(z):
        r = mp.sqrt(z)
        return (function(r) / r - 1) / z, r * z / function(r)

    return target


def cosine(z):
    return (mp.cos(mp.sqrt(z)) - 1) / z, z / mp.cos(mp.sqrt(z))


def log1p(f):
    return (mp.log1p(f) - f) / f**2, f**2 / mp.log1p(f)


def log_ratio(z):
    return 2 * odd(mp.atanh)(z)[0], z / 2


def log_ratio_tail(z):
    return (log_ratio(z)[0] - mp.mpf(2) / 3) / z, z * z / 2


def erf_near(z):
    ratio = mp.erf(mp.sqrt(z)) / mp.sqrt(z)
    return ratio - 1, 1 / ratio


def erf_far(t):
    return mp.log(mp.erfc(1 + t), 2), mp.erfc(1 + t) / mp.erf(1 + t)


def erf_root(t):
    """The far end has extra weight, so that the result there rounds to 1."""
    root = mp.sqrt(mp.erfc(1 + t))
    return root, 2 * root / mp.erf(1 + t) * (1 + t**4 / 20)


def lgamma_near(t):
    value = mp.loggamma(2 + t) / (t * (t + 1))
    return value, 1 / value


def lgamma_far(w):
    x = 1 / mp.sqrt(w)
    stirling = (x - 0.5) * mp.log(x) - x + mp.log(2 * mp.pi) / 2
    return (mp.loggamma(x) - stirling) * x, 1 / (x * mp.loggamma(x))


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def digamma_near(t):
    x = t + 1.25
    value = mp.digamma(x) * x / (x - DIGAMMA_ROOT)
    return value - 1, 1 / value


def digamma_far(w):
    y = 1 / mp.sqrt(w)
    return (mp.digamma(y + 0.5) - mp.log(y)) / w, w / mp.digamma(y + 0.5)


# Each range has a little slack, as the reductions pick their multiples in working precision.
HALF_LN2, EIGHTH_TURN, RATIO = 0.3467, 0.797, 0.1716
FITS = [
    Fit("EXP", "exp(r) = 1 + r P(r)", -HALF_LN2, HALF_LN2, {32: 5, 64: 11}, exponential(mp.e)),
    Fit("EXP2", "2^r = 1 + r P(r)", -0.5, 0.5, {32: 5, 64: 11}, exponential(mp.mpf(2))),
    Fit("EXPM1", "exp(r) = 1 + r + r^2 P(r)", -HALF_LN2, HALF_LN2, {32: 5, 64: 10}, expm1),
    Fit("TANH", "tanh(r) = r + r^3 P(r^2)", 0, HALF_LN2**2 / 4, {32: 2, 64: 6}, odd(mp.tanh)),
    Fit("LOG1P", "log(1 + f) = f + f^2 P(f)", -0.293, 0.4143, {32: 8}, log1p),
    Fit("LOG1P_FRACTION", "log(1 + f) = f + f^2 P(f)", 0, 1, {32: 8}, log1p),
    Fit("LOG_RATIO", "2 atanh(s) = 2 s + s^3 P(s^2)", 0, RATIO**2, {64: 7}, log_ratio),
    Fit(
        "LOG_RATIO_TAIL",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        *(0, RATIO**2, {32: 3, 64: 7}, log_ratio_tail),
    ),
    Fit("SIN", "sin(r) = r + r^3 P(r^2)", 0, EIGHTH_TURN**2, {32: 3, 64: 6}, odd(mp.sin)),
    Fit("COS", "cos(r) = 1 + r^2 P(r^2)", 0, EIGHTH_TURN**2, {32: 3, 64: 7}, cosine),
    Fit("TAN", "tan(r) = r + r^3 P(r^2)", 0, EIGHTH_TURN**2, {32: 6, 64: 14}, odd(mp.tan)),
    Fit("ATAN", "atan(r) = r + r^3 P(r^2)", 0, 1, {32: 8, 64: 20}, odd(mp.atan)),
    Fit("ERF_NEAR", "erf(x) = x + x P(x^2)", 0, 1, {32: 6, 64: 12}, erf_near),
    Fit("ERF_FAR", "erf(1 + t) = 1 - 2^P(t)", 0, 5, {64: 17}, erf_far),
    Fit("ERF_ROOT", "erf(1 + t) = 1 - P(t)^2", 0, 3, {32: 10}, erf_root),
    Fit("LGAMMA_NEAR", "lgamma(2 + t) = t (t + 1) P(t)", -1, 1, {32: 12, 64: 28}, lgamma_near),
    Fit(
        "LGAMMA_FAR",
        "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
        *(0, 1 / 9, {32: 3, 64: 11}, lgamma_far),
    ),
    Fit(
        "DIGAMMA_NEAR",
        "digamma(x) = (x - root) (1 + P(x - 5/4)) / x",
        *(-1.25, 1.25, {64: 32}, digamma_near),
    ),
    Fit(
        "DIGAMMA_FAR",
        "digamma(y + 1/2) = log(y) + P(1 / y^2) / y^2",
        *(0, 1 / 4, {64: 15}, digamma_far),
    ),
]


def lawson(basis: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The combination of columns whose greatest distance from `wanted` is least."""
    orthogonal, triangle = np.linalg.qr(basis)
    emphasis = np.ones(len(wanted))
    for _ in range(100):
        weighted = orthogonal.T * emphasis
        solution = np.linalg.solve(weighted @ orthogonal, weighted @ wanted)
        emphasis *= np.abs(orthogonal @ solution - wanted)
        emphasis = emphasis / emphasis.max() + 1e-9
    return np.linalg.solve(triangle, solution)


def chebyshev(count: int, low: float, high: float) -> np.ndarray:
    """The monomial coefficients of the interval's first Chebyshev polynomials, one a row."""
    slope = 2 / (mp.mpf(high) - low)
    offset = -1 - slope * low
    rows = [np.array([mp.mpf(1)] + [mp.mpf(0)] * (count - 1))]
    for k in range(1, count):
        product = rows[-1] * offset + np.roll(rows[-1], 1) * slope
        rows.append(product if k == 1 else 2 * product - rows[-2])
    return np.array(rows)


def solve(fit: Fit, bits: int) -> tuple[list[np.floating], float]:
    """The coefficients, lowest first, and the greatest weighted error."""
    terms, number = fit.terms[bits], np.dtype(f"float{bits}").type
    unit = np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)
    points = fit.low + (unit + 1) / 2 * (fit.high - fit.low)
    wanted, weights = np.array([fit.target(mp.mpf(point)) for point in points]).T
    exact_points = np.array([mp.mpf(point) for point in points])
    coefficients = np.array([mp.mpf(0)] * terms)

    def residual() -> np.ndarray:
        return ((wanted - np.polyval(coefficients[::-1], exact_points)) * weights).astype(float)

    for fixed in (0, 0, *range(min(ROUNDED_SINGLY + 1, terms))):
        coefficients[:fixed] = [mp.mpf(float(number(c))) for c in coefficients[:fixed]]
        basis = np.polynomial.chebyshev.chebvander(unit, terms - fixed - 1)
        step = lawson(basis * (weights.astype(float) * points**fixed)[:, None], residual())
        coefficients[fixed:] += step @ chebyshev(terms - fixed, fit.low, fit.high)
    rounded = [number(c) for c in coefficients]
    coefficients[:] = [mp.mpf(float(c)) for c in rounded]
    return rounded, np.abs(residual()).max()


def main() -> None:
    print('"""Minimax polynomials by width of float, lowest power first.\n')
    print("Written by tools/fit_polynomials.py. Each error is relative to the function's value.")
    print('"""\n\n# fmt: off')
    for fit in FITS:
        print(f"\n# {fit.identity}\n{fit.name} = {{")
        for bits in fit.terms:
            coefficients, error = solve(fit, bits)
            numbers = textwrap.fill(", ".join(map(str, coefficients)) + ",", 92)
            print(
                f"    {bits}: (  # error {error:.1e}\n{textwrap.indent(numbers, ' ' * 8)}\n    ),"
            )
        print("}")


if __name__ == "__main__":
    main()
