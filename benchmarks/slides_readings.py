"""The readings that SgGN's slides leave open: `python -m benchmarks.slides_readings`.

Their iteration runs in NumPy on ten jumps, with 30 neurons and 825 iterations, for each
cutoff of the SVD, kind of line search and placing of the jumps.
"""

import itertools

import numpy as np
from scipy.optimize import minimize_scalar

from examples.shallow_targets import HEIGHTS, JUMPS, midpoints

from .tables import Table

X, CUTOFFS = midpoints(0, 10, 1000), (1e-6, 1e-10, 1e-14)
LENGTHS = np.append(0, 2.0 ** np.arange(-20, 11))
PLACES = {
    "ours": JUMPS,
    "the integers": np.arange(1, 11),
    "evenly spaced": np.arange(1, 11) * 10 / 11,
}


def refined(loss, index):
    ends = LENGTHS[max(index - 1, 0)], LENGTHS[min(index + 1, len(LENGTHS) - 1)]
    found = minimize_scalar(loss, bounds=ends, options={"xatol": 1e-4 * ends[1]})
    return found.x if found.fun < loss(LENGTHS[index]) else LENGTHS[index]


def least_minimum(loss):
    return refined(loss, np.argmin([*map(loss, LENGTHS)]))


def first_minimum(loss):
    rises = np.diff([*map(loss, LENGTHS)], append=np.inf) > 0
    return refined(loss, np.argmax(rises))


SEARCHES = {"global": least_minimum, "local": first_minimum, "none": lambda _: 1.0}


def basis(knots):
    return np.vstack([np.ones_like(X), np.maximum(X - knots[:, None], 0)])


def iterate(knots, values, cutoff, search):
    """The mean square error at `knots`, and the next knots."""

    def solve(rows, target):
        return np.linalg.pinv(rows @ rows.T, cutoff, hermitian=True) @ (rows @ target)

    def loss(length):
        return np.mean((c @ basis(knots + length * direction) - values) ** 2)

    c = solve(basis(knots), values)
    moving, direction = (
        np.abs(c[1:]) > 1e-14 * np.abs(c[1:]).max(),
        np.zeros_like(knots),
    )
    steps = (knots[moving, None] < X).astype(float)
    direction[moving] = solve(steps, c @ basis(knots) - values) / c[1:][moving]
    return loss(0), knots + search(loss) * direction


def least_error(jumps, cutoff, search):
    values, errors = np.take(HEIGHTS, np.searchsorted(jumps, X)), []
    knots, before = np.arange(30) / 3, None
    while len(errors) < 825 and not np.array_equal(knots, before):
        before, (error, knots) = knots, iterate(knots, values, cutoff, search)
        errors.append(error)
    return min(errors)


if __name__ == "__main__":
    table = Table("slides-readings", "jumps", "line search", *map(str, CUTOFFS))
    for place, search in itertools.product(PLACES, SEARCHES):
        errors = (least_error(PLACES[place], x, SEARCHES[search]) for x in CUTOFFS)
        table.add(place, search, *(f"{error:.1e}" for error in errors))
