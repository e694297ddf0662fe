"""Loads what other libraries computed. vectors/README.md describes the files."""

import json
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("JAXBLOCK_VECTORS") or Path(__file__).parent / "vectors")


def load(name):
    """The cases of NAME.json, each with its arrays from NAME.npz."""
    cases = json.loads((FOLDER / f"{name}.json").read_text())["cases"]
    if (FOLDER / f"{name}.npz").exists():
        by_id = {case["id"]: case for case in cases if "id" in case}
        with np.load(FOLDER / f"{name}.npz") as arrays:
            for key in arrays.files:
                case, field = key.split("/")
                by_id[case][field] = arrays[key]
    return cases
