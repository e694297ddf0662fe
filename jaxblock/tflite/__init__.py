"""Runs quantized .tflite models in JAX, with the integers that a chosen runtime gives."""

from jaxblock.tflite.comparison import Comparison, Difference, compare
from jaxblock.tflite.export import export_layer
from jaxblock.tflite.loader import load
from jaxblock.tflite.model import Layer, Model, Tensor

__all__ = [
    "Comparison",
    "Difference",
    "Layer",
    "Model",
    "Tensor",
    "compare",
    "export_layer",
    "load",
]
