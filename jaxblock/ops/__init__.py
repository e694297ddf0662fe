"""The public operations: check, normalise, and hand one plain problem to a backend."""
