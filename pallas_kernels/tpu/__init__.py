"""Mosaic TPU kernels. `tiles` is plain Python; the other modules import Pallas."""
