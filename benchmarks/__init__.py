"""Benchmarks: each checks its answer, then times jaxblock beside its peers."""
