"""python -m benchmarks [NAME ...]: runs the named benchmarks, or all of them."""

import importlib
import os

import jax
from absl import app

NAMES = (
    "byte_kernels",
    "contractions",
    "matmuls",
    "networks",
    "patches",
    "quantized",
    "reorder",
    "streams",
)


def main(argv: list[str]) -> None:
    if unknown := set(argv[1:]) - set(NAMES):
        raise app.UsageError(f"no benchmark is named {unknown.pop()}; there are {', '.join(NAMES)}")
    # Several processes share the card.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name in argv[1:] or NAMES:
        print(f"\n== {name} ==")
        importlib.import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    app.run(main)
