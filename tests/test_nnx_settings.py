"""Each setting of Flax's layers, and each way to call them, is honoured or refused by name."""

import functools
import inspect
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import assert_same
from tests.test_nnx import (
    INIT,
    QConv,
    QLinear,
    X,
    assert_near,
    nnx,
    normal,
    quantize_model,
    trained_norm,
)

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
RANGE = (X.max() - X.min()) / np.float32(255)


@pytest.fixture(autouse=True)
def flax_defaults():
    """Flax's own code mixes dtypes and ranks."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def linear(**options):
    return nnx.Linear(4, 4, **INIT | options)


def conv(**options):
    return nnx.Conv(4, 4, (3, 3), **INIT | options)


def apply(layer, x):
    return layer(x)


def stack_of(make, **options):
    return nnx.vmap(lambda _: make(), **options)(jnp.arange(2))


class Holder(nnx.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x), norm=None):
        self.layer, self.call, self.norm = layer, call, norm

    def __call__(self, x):
        y = self.call(self.layer, x)
        return y if self.norm is None else self.norm(y)


def folded(layer, norm, x=X):
    model = Holder(layer, norm=norm)
    model.eval()
    return model, quantize_model(model, x, fold=[(layer, norm)])


def doubled(function):
    return lambda *args, **kwargs: jax.tree.map(lambda y: 2 * y, function(*args, **kwargs))


def test_every_argument_of_the_installed_flax_is_accounted_for():
    with warnings.catch_warnings(action="error"):
        QLinear(linear(), X, norm=trained_norm(4))
        _, int8 = folded(conv(), trained_norm(4))
    for theirs, ours in [(nnx.Linear, QLinear), (nnx.Conv, QConv), (nnx.BatchNorm, int8.norm)]:
        names = [set(inspect.signature(each.__call__).parameters) for each in (theirs, ours)]
        assert names[0] - names[1] <= {"self"}


@pytest.mark.parametrize(
    ("make", "hook", "default"),
    [
        (linear, "dot_general", lax.dot_general),
        (conv, "conv_general_dilated", lax.conv_general_dilated),
        (linear, "promote_dtype", linear().promote_dtype),
        (conv, "promote_dtype", linear().promote_dtype),
    ],
)
def test_a_hook_is_refused_unless_it_changes_nothing(make, hook, default):
    model = nnx.Sequential(linear(), make(**{hook: doubled(default)}))
    with pytest.raises(ValueError, match=rf"model.layers\[1\]: .* {hook} hook .* skip=\[model.l"):
        quantize_model(model, X)
    assert_near(quantize_model(model, X, skip=model.layers[1])(X), model(X))
    harmless = make(**{hook: jax.named_call(default, name="logged")}, precision="highest")
    assert_same(quantize_model(harmless, X)(X), quantize_model(make(), X)(X))


def test_a_hook_that_acts_only_on_images_is_refused():
    def hook(x, *args, **kwargs):
        return lax.dot_general(2 * x if x.ndim == 4 else x, *args, **kwargs)

    model = Holder(linear(dot_general=hook))
    assert_near(quantize_model(model, X[0])(X[0]), model(X[0]))
    with pytest.raises(ValueError, match=r"model.layer: its dot_general hook .* skip=\[model.l"):
        quantize_model(model, X)


@pytest.mark.parametrize("make", [conv, functools.partial(nnx.LinearGeneral, 4, 4, **INIT)])
def test_a_bias_that_is_switched_off_later_counts_as_in_flax(make):
    layer = make(bias_init=nnx.initializers.constant(5.0))
    layer.use_bias = False
    assert_near(quantize_model(layer, X, activations="static")(X), layer(X))


def test_hooks_are_refused_in_norms_stacks_and_single_layers():
    with pytest.raises(ValueError, match=r"model.layer: BatchNorm's promote_dtype hook"):
        folded(linear(), trained_norm(4, promote_dtype=doubled(linear().promote_dtype)))
    make = functools.partial(linear, dot_general=doubled(lax.dot_general))
    with pytest.raises(ValueError, match="dot_general hook"):
        QLinear(make(), X)
    with pytest.raises(ValueError, match="dot_general hook"):
        quantize_model(stack_of(make), X, call=nnx.vmap(apply, in_axes=(0, None)))
    with pytest.raises(ValueError, match=r"skip=\[model.layers\[0\], model.layers\[1\]\]"):
        quantize_model(nnx.Sequential(make(), make()), X)


def test_an_unknown_attribute_is_warned_of_and_a_new_option_refused(monkeypatch):
    layer, norm = linear(), trained_norm(4)
    layer.gain, norm.shift = 2, 1
    with pytest.warns(UserWarning, match="model.layer.gain, model.norm.shift") as caught:
        folded(layer, norm)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="layer.gain"):
        QLinear(layer, X)

    def newer_constructor(self, *, gain=1):
        pass

    monkeypatch.setattr(nnx.Linear, "__init__", newer_constructor)
    with pytest.raises(ValueError, match="option gain is newer"):
        QLinear(layer, X)


def cast(layer, dtype):
    nnx.update(layer, jax.tree.map(lambda a: a.astype(dtype), nnx.state(layer)))
    return layer


@pytest.mark.parametrize("x_dtype", [F32, BF16, jnp.int32])
@pytest.mark.parametrize(
    ("layer", "norm"),
    [
        (lambda: linear(dtype=BF16, preferred_element_type=F32), None),
        (lambda: conv(dtype=BF16, preferred_element_type=F32, use_bias=False), None),
        (lambda: linear(preferred_element_type=BF16, use_bias=False), None),
        (lambda: linear(preferred_element_type=BF16), None),
        (lambda: linear(param_dtype=BF16, preferred_element_type=F32), None),
        (lambda: linear(dtype=np.dtype(F16)), None),
        (lambda: cast(linear(), BF16), None),
        (lambda: conv(param_dtype=BF16, mask=np.ones((3, 3, 4, 4), F32)), None),
        (lambda: linear(param_dtype=BF16), lambda: trained_norm(4, param_dtype=BF16)),
        (lambda: linear(dtype=F16), lambda: cast(trained_norm(4), F16)),
        (linear, lambda: trained_norm(4, dtype=BF16)),
    ],
)
def test_the_result_has_the_dtype_of_the_float_layers(layer, norm, x_dtype):
    model = Holder(layer(), norm=norm and norm())
    model.eval()
    kind, x = QConv if isinstance(model.layer, nnx.Conv) else QLinear, X.astype(x_dtype)
    int8 = jax.eval_shape(lambda x: kind(model.layer, X, norm=model.norm)(x), x)
    assert int8.dtype == jax.eval_shape(model, x).dtype


def test_a_wider_preferred_type_keeps_its_digits():
    wide = QLinear(linear(dtype=BF16, preferred_element_type=F32), X)
    assert_same(wide(X), QLinear(linear(), X)(X))


@pytest.mark.parametrize(
    "options",
    [
        {"axis": 3},
        {"axis": (-1,), "use_scale": False, "use_bias": False, "epsilon": 0.5},
        {"axis_name": "batch", "momentum": 0.1, "use_fast_variance": False},
    ],
)
def test_batch_norm_options_fold(options):
    model, int8 = folded(linear(), trained_norm(4, **options))
    assert_near(int8(X), model(X))


def test_a_batch_norm_on_another_axis_does_not_fold():
    cube = X[:, :4, 0]  # Axis 1 has as many entries as there are features.
    with pytest.raises(ValueError, match=r"model.layer: .* axis 1, .* on axis 2; do not fold"):
        folded(linear(), trained_norm(4, axis=1), cube)
    with pytest.raises(ValueError, match="on axis 1"):
        QLinear(linear(), cube, norm=trained_norm(4, axis=1))
    with pytest.raises(ValueError, match="on axis 3"):
        QConv(conv(), X, norm=trained_norm(4, axis=3))(X[None, :, :, :4])
    with pytest.raises(ValueError, match=r"fold model.norm into model.layer: .* on axis -2"):
        folded(linear(), trained_norm(4, axis=-2), cube)


def test_a_folded_norm_refuses_batch_statistics():
    _, int8 = folded(linear(), trained_norm(4))
    assert int8.norm(X, True, mask=X > 0) is X
    with pytest.raises(ValueError, match=r"model.norm is called with use_running_average=False"):
        int8.norm(X, use_running_average=False)


def test_annotations_follow_the_axes_that_they_name():
    init = nnx.with_partitioning(normal, ("rows", "columns"), eager_sharding=False, tag="mine")
    make = functools.partial(linear, kernel_init=init)

    def specs(layer):
        return nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(layer)))

    int8 = QLinear(make(), X)
    assert int8.int8_kernel.tag == "mine"
    assert specs(int8) == {
        "int8_kernel": jax.P("rows", "columns"),
        **dict.fromkeys(("w_scale", "int32_bias"), jax.P("columns")),
        **dict.fromkeys(("x_scale", "x_zero_point"), jax.P()),
    }
    stack = stack_of(make, transform_metadata={nnx.PARTITION_NAME: "layers"})
    assert specs(quantize_model(stack, X, call=nnx.vmap(apply, in_axes=(0, None)))) == {
        "int8_kernel": jax.P("layers", "rows", "columns"),
        **dict.fromkeys(("w_scale", "int32_bias"), jax.P("layers", "columns")),
        **dict.fromkeys(("x_scale", "x_zero_point"), jax.P("layers")),
    }


RNGS = {"rngs": nnx.Rngs(0)}
SCALED = {"scale_init": lambda key, shape: 3 * normal(key, shape, F32), **RNGS}


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.WeightNorm(conv(), **SCALED),
        lambda: nnx.WeightNorm(nnx.Sequential(linear(), linear()), use_scale=False, **RNGS),
        lambda: nnx.SpectralNorm(linear(), **RNGS),
        lambda: nnx.LoRA(4, 2, 4, base_module=linear(), b_initializer=normal, **RNGS),
    ],
)
def test_a_wrapped_layer_is_quantized_with_the_weights_that_it_uses(make):
    model = make()
    before = jax.device_get(nnx.to_pure_dict(nnx.state(model)))
    int8 = quantize_model(model, X)
    jax.tree.map(assert_same, nnx.to_pure_dict(nnx.state(model)), before)
    assert not any(type(m) in (nnx.Linear, nnx.Conv) for _, m in nnx.iter_modules(int8))
    model.eval()
    assert_near(jax.jit(lambda x: int8(x))(X), model(X))


def test_a_stack_of_wrapped_layers():
    stack = stack_of(lambda: nnx.WeightNorm(linear(), **SCALED | {"rngs": nnx.Rngs(0)}))
    call = nnx.vmap(apply, in_axes=(0, None))
    assert_near(call(quantize_model(stack, X, call=call), X), call(stack, X))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: jax.vmap(jax.vmap(layer))(x),
        lambda layer, x: jax.checkpoint(lambda x: layer(x))(x),
        lambda layer, x: jax.jit(lambda layer, x: layer(x))(layer, x),
        lambda layer, x: lax.map(lambda x: layer(x), x),
        lambda layer, x: lax.cond(x.max() > 0, lambda x: layer(x), lambda x: x, x),
        lambda layer, x: jax.jvp(lambda x: layer(x), (x,), (x,))[0],
        lambda layer, x: nnx.vmap(apply, in_axes=(None, 0))(layer, x),
        lambda layer, x: nnx.remat(apply)(layer, x),
        lambda layer, x: layer(x / 9) + jax.vmap(layer)(x),
        lambda layer, x: layer(inputs=x, out_sharding=None),
    ],
)
def test_a_layer_is_measured_under_any_transform(call):
    model = Holder(linear(), call)
    int8 = quantize_model(model, X)
    assert int8.layer.x_scale[...] == RANGE
    assert_near(int8(jnp.asarray(X)), model(jnp.asarray(X)))
    empty = nnx.eval_shape(lambda: quantize_model(Holder(linear(), call), X))
    assert jax.tree.structure(nnx.state(empty)) == jax.tree.structure(nnx.state(int8))


def test_each_layer_of_a_stack_is_measured_under_jax_transforms():
    def scan(stack, x):
        return lax.scan(lambda x, layer: (10 * layer(x), None), x, stack)[0]

    def both(stack, x):
        return jax.vmap(lambda layer, x: jax.vmap(layer)(x))(stack, jnp.stack([x, 4 * x]))

    stack = stack_of(linear)
    assert_near(scan(quantize_model(stack, X, call=scan), X), scan(stack, X))
    assert_same(quantize_model(stack, X, call=both).x_scale[...], np.float32([RANGE, 4 * RANGE]))


def test_a_recurrent_network():
    cell = nnx.GRUCell(4, 4, kernel_init=normal, recurrent_kernel_init=normal, rngs=nnx.Rngs(0))
    model = nnx.RNN(cell)
    assert_near(quantize_model(model, X[0])(X[0]), model(X[0]))


def test_quantizing_under_jit_measures_or_fails():
    assert nnx.jit(quantize_model)(Holder(linear()), X).layer.x_scale[...] == RANGE
    unseen = Holder(linear(), lambda layer, x: jax.vmap(layer)(x))
    with pytest.raises(Exception, match=r"never reach model.layer.* outside jit"):
        # `nnx.jit` writes its results into the model it is given, and on a GPU failed ones too.
        jax.block_until_ready(nnx.jit(quantize_model)(nnx.clone(unseen), X))
        jax.effects_barrier()
    forked = Holder(linear(), lambda layer, x: layer(x) * (1 + isinstance(layer, nnx.Linear)))
    with pytest.raises(Exception, match="replacing the layers changes"):
        jax.block_until_ready(nnx.jit(quantize_model)(forked, X))
        jax.effects_barrier()
    # A GPU remembers those errors, and they must not come back when the advice is followed.
    for model in (Holder(linear()), unseen):
        assert quantize_model(model, X).layer.x_scale[...] == RANGE


def test_an_earlier_programs_error_does_not_fail_a_calibration(monkeypatch):
    """A CPU raises a callback's error at once, so this leaves one behind as a GPU does."""
    from jax._src.dispatch import runtime_tokens

    failed = mock.Mock(**{"block_until_ready.side_effect": RuntimeError("an earlier error")})
    monkeypatch.setattr(runtime_tokens, "output_runtime_tokens", {jax.devices()[0]: failed})
    with pytest.raises(RuntimeError, match="an earlier error"):
        jax.effects_barrier()
    mapped = Holder(linear(), lambda layer, x: jax.vmap(layer)(x))
    assert quantize_model(mapped, X).layer.x_scale[...] == RANGE


class OwnWeightNorm(nnx.WeightNorm):
    def __call__(self, x):
        return super().__call__(x)


def mapping_params_only(stack, x):
    axes = nnx.StateAxes({nnx.Param: 0, ...: None})
    return nnx.vmap(apply, in_axes=(axes, None))(stack, x)


def resized(layer):
    layer.kernel = nnx.Param(jnp.ones((4, 1)))
    return layer


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("complex64", lambda: Holder(linear(param_dtype=jnp.complex64))),
        ("hook", lambda: Holder(linear(dot_general=lambda x, *_, **__: x.reshape(X.shape)))),
        ("not a float", lambda: Holder(linear(preferred_element_type=jnp.int32))),
        (r"shape \(4, 1\)", lambda: Holder(resized(linear()))),
        ("way of its own", lambda: Holder(OwnWeightNorm(linear(), **RNGS))),
        ("nnx.Variable, not nnx.Param", lambda: Holder(stack_of(linear), mapping_params_only)),
        ("its class", lambda: Holder(linear(), lambda f, x: f(x) + isinstance(f, nnx.Linear))),
        ("its weights", lambda: Holder(linear(), lambda f, x: f(x) + getattr(f, "bias", 0))),
        ("a gradient", lambda: Holder(linear(), lambda f, x: jax.grad(lambda x: f(x).sum())(x))),
    ],
)
def test_refusals_name_the_layer(message, make):
    with pytest.raises(ValueError, match=f"cannot quantize model.layer: .*{message}"):
        quantize_model(make(), X)


def test_a_stack_on_another_axis_is_refused():
    call = nnx.vmap(apply, in_axes=(1, None))
    for size in (2, 4):  # With 4, the kernel's shape is that of a stack on the first axis.
        stack = nnx.vmap(lambda _: linear(), out_axes=1)(jnp.arange(size))
        with pytest.raises(ValueError, match=r"skip=\[model.layer\]"):
            quantize_model(Holder(stack, call), X)


def test_padding_that_flax_cannot_run_is_refused():
    for options in ({"padding": "CAUSAL"}, {"padding": "CIRCULAR", "input_dilation": 2}):
        with pytest.raises(ValueError, match="Flax cannot run"):
            QConv(conv(**options), X)


def test_layers_in_containers_and_shared_between_parts():
    model, shared = Holder(None, lambda _, x: x), linear()
    model.z, model.a = nnx.Dict(one=shared), nnx.data(({"deep": shared}, linear()))
    int8 = quantize_model(model, X, call=lambda m, x: m.a[1](m.z["one"](x)))
    assert type(int8.a[1]) is type(int8.z["one"]) is QLinear
    assert int8.a[0]["deep"] is int8.z["one"]
