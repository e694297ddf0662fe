"""Several devices and processes. JAX fixes their number at its start, so these start their own."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxblock as jb
from tests import reference
from tests.support import assert_same, random_integers
from tests.tflite.builder import Builder

ROOT = Path(__file__).parents[1]


def with_cpus(count):
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    path = os.pathsep.join([str(Path(jb.__file__).parents[1]), *sys.path])
    return kept | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count), "PYTHONPATH": path}


def test_eight_devices():
    line = [sys.executable, "-m", "pytest", "-n0", "-q", "tests/eight_devices.py"]
    subprocess.run(line, check=True, cwd=ROOT, env=with_cpus(8))


def test_two_processes_give_the_bytes_of_one_device(tmp_path):
    rng = np.random.default_rng(0)
    samples, w = random_integers(rng, (21, 8)), random_integers(rng, (5, 8))
    b = Builder()
    x = b.input((1, 8), np.int8, 0.5)
    b.op("FULLY_CONNECTED", [x, b.constant(w, 1 / 128)], b.tensor((1, 5), np.int8, 1.0))
    (tmp_path / "m.tflite").write_bytes(b.build())
    expected = reference.float64_scale(reference.matmul(samples, w.T), 1 / 256)
    np.savez(tmp_path / "data.npz", input=samples, labels=np.r_[-1, expected.argmax(1)[1:]])

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [sys.executable, ROOT / "examples" / "distributed.py", "--model=m.tflite"]
    line += ["--data=data.npz", "--output=y.npy", "--share=3", "--processes=2"]
    line += [f"--coordinator=127.0.0.1:{port}"]
    options = {"cwd": tmp_path, "env": with_cpus(2), "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as cleanup:
        processes = [subprocess.Popen([*line, f"--process={i}"], **options) for i in range(2)]
        for process in processes:
            cleanup.callback(process.kill)
        printed = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert "20 of 21 correct, on 4 device(s) in 2 process(es)" in printed[0]
    assert_same(np.load(tmp_path / "y.npy"), expected)
    assert_same(jax.jit(jb.tflite.load(b.build()))(samples), expected)
