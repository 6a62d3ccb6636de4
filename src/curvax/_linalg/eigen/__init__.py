"""Eigensolvers, spectral estimates and the condition-number lemma."""

from .base import AbstractEigensolver, EigenSolution
from .estimates import (
    DensityEstimate,
    Estimate,
    estimate_density,
    estimate_diagonal,
    estimate_effective_dimension,
    estimate_logdet,
    estimate_trace,
)
from .lanczos import Lanczos
from .lemma import PCGPrediction, predict_pcg
from .orthogonal_iteration import OrthogonalIteration

__all__ = [
    "AbstractEigensolver",
    "DensityEstimate",
    "EigenSolution",
    "Estimate",
    "Lanczos",
    "OrthogonalIteration",
    "PCGPrediction",
    "estimate_density",
    "estimate_diagonal",
    "estimate_effective_dimension",
    "estimate_logdet",
    "estimate_trace",
    "predict_pcg",
]
