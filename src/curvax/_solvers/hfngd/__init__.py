"""Hessian-free natural gradient descent."""
