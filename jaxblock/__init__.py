"""Exact int8 inference and blocked memory layouts for JAX."""
