"""Layer 1: symmetric lineax operators."""
