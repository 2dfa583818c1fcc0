"""Certificates by randomised smoothing. `algorithms.py` is the procedure; the rest serves it."""
