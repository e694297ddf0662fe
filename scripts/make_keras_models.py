"""Makes the benchmarks' models: python scripts/make_keras_models.py FOLDER [NAME ...].

Each is a Keras network with seeded random weights, put through TensorFlow's own converter, so its
operators are those of a user's file. NAME.npz gets samples, and what LiteRT's reference kernels
give for them. This needs tensorflow and ai-edge-litert. An existing NAME.tflite is kept.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

NAMES = ("ResNet50", "EfficientNetB0", "DenseNet121", "MobileNetV3Large", "Segmenter")
_SAMPLES = 3


def segmenter(keras: Any) -> Any:
    """A small DeepLab, with dilated convolutions, bilinear resizing and uint8 edges."""
    layers = keras.layers

    def block(x: Any, features: int | None, side: int = 1, stride: int = 1, rate: int = 1) -> Any:
        options = {"padding": "same", "dilation_rate": rate, "use_bias": False}
        if features is None:
            x = layers.DepthwiseConv2D(side, stride, **options)(x)
        else:
            x = layers.Conv2D(features, side, stride, **options)(x)
        return layers.ReLU()(layers.BatchNormalization()(x))

    image = keras.Input((257, 257, 3), batch_size=1)
    early = block(block(block(image, 32, 3, 2), None, 3, 2), 64)
    x = block(block(block(block(early, None, 3, 2), 128), None, 3, rate=2), 256)
    pooled = layers.Resizing(33, 33)(block(layers.GlobalAveragePooling2D(keepdims=True)(x), 128))
    branches = [block(x, 128), block(x, 128, 3, rate=6), block(x, 128, 3, rate=12), pooled]
    x = layers.Resizing(65, 65)(block(layers.Concatenate()(branches), 128))
    x = block(layers.Concatenate()([x, block(early, 48)]), 128, 3)
    return keras.Model(image, layers.Resizing(257, 257)(layers.Conv2D(21, 1)(x)))


def converted(name: str) -> bytes:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    # No softmax: on the flat scores of random weights, the runtimes' own one aborts.
    options = {"weights": None, "input_shape": (224, 224, 3), "classifier_activation": None}
    model = (
        segmenter(keras) if name == "Segmenter" else getattr(keras.applications, name)(**options)
    )
    shape = (4, *model.input_shape[1:])
    images = np.random.default_rng(0).uniform(0, 255, shape).astype(np.float32)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0  # So that one pass gives it these images' statistics.
    model(images[: model.input_shape[0]], training=True)

    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in images[:2])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    edge = tf.uint8 if name == "Segmenter" else tf.int8
    converter.inference_input_type = converter.inference_output_type = edge
    return converter.convert()


def write_answers(path: Path) -> None:
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    (x,), (y,) = litert.get_input_details(), litert.get_output_details()
    shape = (_SAMPLES, *x["shape"][1:])
    samples = np.random.default_rng(1).integers(0, 256, shape, np.uint8).view(x["dtype"])
    results = []
    for sample in samples:
        litert.set_tensor(x["index"], sample[None])
        litert.invoke()
        results.append(litert.get_tensor(y["index"]))
    np.savez_compressed(path.with_suffix(".npz"), input=samples, output_ref=np.concatenate(results))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or NAMES:
        if not (path := Path(sys.argv[1], f"{name}.tflite")).exists():
            path.write_bytes(converted(name))
        write_answers(path)
