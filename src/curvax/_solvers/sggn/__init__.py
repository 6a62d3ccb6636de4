"""Structure-guided Gauss-Newton, for shallow ReLU networks."""
