"""What a step holds besides its preconditioner, and what that leaves of the budget."""

from ..._checks import check_fits
from .model import Model

# Vectors in the solver's loops, of the unknowns' size and of the residuals'.
_UNKNOWN_VECTORS, _RESIDUAL_VECTORS = 48, 16


def _base_entries(model: Model) -> int:
    n, m, dtype, _ = model.shape
    by_point = model.footprint // dtype.itemsize // model.devices.count
    return by_point + _UNKNOWN_VECTORS * n + _RESIDUAL_VECTORS * m


def spare_entries(model: Model) -> int:
    """The numbers that a policy may hold on each device."""
    return model.shape.memory // model.shape.dtype.itemsize - _base_entries(model)


def check_step_fits(model: Model, entries: int = 0, what: str = "A step") -> None:
    """Refuse a step whose policy holds `entries` numbers, if that is too many."""
    check_fits(
        what,
        _base_entries(model) + entries,
        model.shape.dtype,
        "Raise `HFNGD(memory=...)`, or use fewer points or more devices.",
        model.shape.memory,
    )
