"""Preconditioner policies: how a step approximates the Gauss-Newton matrix."""
