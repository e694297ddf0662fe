"""Mosaic GPU kernels for Hopper. `tiles` is plain Python; the other modules import Pallas."""
