"""Hessian-free natural gradient descent."""

from .controls.bold import BoldControl
from .controls.cautious import CautiousControl
from .controls.line_search import LineSearchControl
from .model import Model
from .parts import (
    SKETCH,
    AbstractCurvature,
    AbstractPreconditionerPolicy,
    AbstractStepControl,
    Report,
)
from .policies.dense import DensePolicy
from .policies.diagonal import DiagonalPolicy, IdentityPolicy
from .policies.eigen import EigenPolicy
from .policies.sketch import SketchPolicy
from .solver import HFNGD

__all__ = [
    "HFNGD",
    "SKETCH",
    "AbstractCurvature",
    "AbstractPreconditionerPolicy",
    "AbstractStepControl",
    "BoldControl",
    "CautiousControl",
    "DensePolicy",
    "DiagonalPolicy",
    "EigenPolicy",
    "IdentityPolicy",
    "LineSearchControl",
    "Model",
    "Report",
    "SketchPolicy",
]
