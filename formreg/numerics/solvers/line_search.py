"""Backtracking line search by step halving."""

from collections.abc import Callable

from formreg.numerics.arrays import Array


def search_by_step_halving[State](
    start: Array,
    step: Array,
    evaluate: Callable[[Array], State | None],
    is_acceptable: Callable[[Array, State], bool],
    max_trials: int,
) -> tuple[Array, State] | None:
    """Return the first acceptable point `start + step / 2**k`, with `evaluate(point)`.

    `evaluate` returns None at an infeasible point, and `is_acceptable(point, state)` tests a
    feasible one. Return None if no k below `max_trials` gives an acceptable point.
    """
    for _ in range(max_trials):
        point = start + step
        state = evaluate(point)
        if state is not None and is_acceptable(point, state):
            return point, state
        step = step / 2
    return None
