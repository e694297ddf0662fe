"""Pallas kernels as plain functions of arrays and tile sizes. Never imports jaxblock."""
