"""Evaluates a .tflite classifier on a data set, over all the devices of several processes.

Start it once in each process, such as on each host of a cluster:

    python examples/distributed.py --coordinator 127.0.0.1:5000 --processes 2 --process 0 &
    python examples/distributed.py --coordinator 127.0.0.1:5000 --processes 2 --process 1

With no --model and --data it takes the digits that come with the package.
"""

import functools
import importlib.resources
import math
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging
from jax.experimental import multihost_utils

import jaxblock as jb

DIGITS = importlib.resources.files("jaxblock.cli") / "digits"

MODEL = flags.DEFINE_string("model", str(DIGITS / "model.tflite"), "A .tflite classifier.")
DATA = flags.DEFINE_string(
    "data", str(DIGITS / "held_out.npz"), "An .npz with the arrays `input` and `labels`."
)
OUTPUT = flags.DEFINE_string("output", None, "An .npy file, to which process 0 writes the scores.")
SHARE = flags.DEFINE_integer("share", 64, "Samples for each device at a time.", lower_bound=1)
COORDINATOR = flags.DEFINE_string("coordinator", None, "HOST:PORT, where process 0 listens.")
PROCESSES = flags.DEFINE_integer("processes", 1, "How many processes there are.", lower_bound=1)
PROCESS = flags.DEFINE_integer("process", 0, "Which of them this is, from 0.", lower_bound=0)


def evaluate(model: jb.tflite.Model, samples: np.ndarray, share: int) -> np.ndarray:
    """Every sample's scores, in every process. A device is sent only its own samples."""
    mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows")
    # Inside shard_map each device runs kernels; under a sharded jit, XLA would run everything.
    step = jax.jit(jax.shard_map(model, mesh=mesh, in_specs=rows, out_specs=rows))
    size = share * mesh.size

    def read(indices: np.ndarray, part: Any) -> np.ndarray:
        return samples[indices[part[0]]]

    def scores_from(start: int) -> np.ndarray:
        # The last batch wraps around, so that one compiled program serves all.
        indices = np.arange(start, start + size) % len(samples)
        shape, sharding = (size, *samples.shape[1:]), jax.NamedSharding(mesh, rows)
        batch = jax.make_array_from_callback(shape, sharding, functools.partial(read, indices))
        return multihost_utils.process_allgather(step(batch), tiled=True)

    batches = [scores_from(i * size) for i in range(math.ceil(len(samples) / size))]
    return np.concatenate(batches)[: len(samples)]


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}; see --help")
    if PROCESS.value >= PROCESSES.value:
        raise app.UsageError(f"--process must be less than --processes, {PROCESSES.value}")
    if PROCESSES.value > 1:
        if not COORDINATOR.value:
            raise app.UsageError("several processes need --coordinator HOST:PORT")
        # Before anything else touches a device.
        jax.distributed.initialize(
            COORDINATOR.value,
            PROCESSES.value,
            PROCESS.value,
            coordinator_bind_address=COORDINATOR.value,
            cluster_detection_method="deactivate",
        )
    try:
        model = jb.tflite.load(MODEL.value)
        with np.load(DATA.value) as data:
            samples, labels = data["input"], data["labels"]
    except (OSError, KeyError, ValueError) as error:
        raise app.UsageError(str(error)) from None

    scores = evaluate(model, samples, SHARE.value)
    if jax.process_index() == 0:
        correct = np.sum(scores.reshape(len(scores), -1).argmax(axis=1) == labels)
        print(
            f"{correct} of {len(labels)} correct, on {jax.device_count()} device(s) in "
            f"{jax.process_count()} process(es)"
        )
        if OUTPUT.value:
            np.save(OUTPUT.value, scores)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
