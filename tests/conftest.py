import gc
import os
from pathlib import Path

# Test processes share one GPU, so none may claim most of its memory up front.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The native kernel is compiled once for all processes of all runs, and not into the user's cache.
os.environ["JAXBLOCK_CACHE"] = str(Path(__file__).parents[1] / ".pytest_cache" / "native")
# Only its own tests keep compiled models, so that the others compile what they test.
os.environ["JAXBLOCK_CACHE_BYTES"] = "0"

# Each interpreted warpgroup that waits at a barrier holds one of XLA's threads.
os.environ.setdefault("PJRT_NPROC", "8")

import hypothesis
import jax

pytest_plugins = ["tests.selection"]

# Tracing makes many objects that die young, and looking for cycles among them is wasted time.
gc.set_threshold(50_000)

# Users may run with these on, so every test does.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
