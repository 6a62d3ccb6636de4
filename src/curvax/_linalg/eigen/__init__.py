"""Eigensolvers, spectral estimates and the condition-number lemma."""

from .base import AbstractEigensolver, EigenSolution
from .lanczos import Lanczos
from .orthogonal_iteration import OrthogonalIteration

__all__ = ["AbstractEigensolver", "EigenSolution", "Lanczos", "OrthogonalIteration"]
