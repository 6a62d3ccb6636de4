"""Eigensolvers, spectral estimates and the condition-number lemma."""
