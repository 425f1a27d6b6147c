"""`Quantized` as a container of PyTorch's and JAX's tensors."""

import sys

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import mxcast
import mxcast.torch
from support.arrays import BUFFERS, assert_same, raw, to_torch, values
from support.backends import python
from support.container import KINDS, check_against_numpy, check_different_amaxes, saved_and_loaded

CPU = jax.devices("cpu")[0]
X = values(384, 72)


@pytest.fixture
def node():
    """Registers the pytree node for one test, so that the others run without it."""
    mxcast.torch.register_pytree()
    yield
    pytree._deregister_pytree_node(mxcast.Quantized)
    if cxx := sys.modules.get("torch.utils._cxx_pytree"):
        cxx.optree.unregister_pytree_node(mxcast.Quantized, namespace="torch")


def to_jax(array):
    return jax.device_put(array, CPU)


@pytest.mark.parametrize(
    ("convert", "kind"),
    [*((to_torch, kind) for kind in KINDS), (to_jax, "mxfp8"), (to_jax, "nvfp4")],
)
def test_slices_and_joins_have_numpys_bytes(convert, kind):
    check_against_numpy(convert, kind)


@pytest.mark.parametrize("convert", [to_torch, to_jax])
def test_different_amaxes(convert):
    check_different_amaxes(convert)


@pytest.mark.parametrize("convert", [to_torch, to_jax])
def test_files_come_back_in_their_framework(convert, tmp_path):
    for q, loaded in saved_and_loaded(convert, tmp_path):
        assert type(loaded.data) is type(q.data) and loaded.device == q.device
        assert (loaded.data.dtype, loaded.scale.dtype) == (q.data.dtype, q.scale.dtype)


def test_a_file_of_an_absent_framework_comes_back_in_numpy(tmp_path):
    mxcast.save(tmp_path / "w", {"w": mxcast.quantize(to_torch(X), "nvfp4")})
    python(
        "import sys; sys.modules['torch'] = None; import mxcast, numpy\n"
        f"q = mxcast.load({str(tmp_path / 'w')!r})['w']\n"
        "assert isinstance(mxcast.dequantize(q), numpy.ndarray)"
    )


def test_slices_and_joins_under_jit():
    def swap(q):
        wrapped = mxcast.Quantized("nvfp4", q.shape, q.dtype, **q._keywords())
        return mxcast.concatenate([wrapped[100:], q[:100]])

    q = mxcast.quantize(to_jax(X), "nvfp4", swizzle=True)
    expected = np.roll(np.asarray(mxcast.dequantize(q)), -100, 0)
    assert raw(mxcast.dequantize(jax.jit(swap)(q))) == raw(expected)


def test_moving_jax_arrays():
    q = mxcast.quantize(to_jax(X), **KINDS["nvfp4"])
    for device in ("cpu", CPU):
        assert q.to(device).device == CPU
        assert_same(q.to(device), q)
    with pytest.raises(ValueError, match="device is 'cpu:99'"):
        q.to("cpu:99")


@pytest.mark.parametrize("sizes", [[128, 256], np.array([128, 256])], ids=["list", "numpy"])
def test_moving_pytorch_tensors(sizes):
    q = mxcast.quantize(to_torch(X), "nvfp4", columnwise=True, group_sizes=sizes)
    assert q.device == torch.device("cpu") and q.to("cpu").data is q.data
    moved = q.to("meta", non_blocking=True)
    assert moved.device.type == "meta" and moved.data.dtype == q.data.dtype
    assert all(getattr(moved, name).is_meta for name in (*BUFFERS, "group_sizes"))
    with pytest.raises(TypeError, match=r"device is torch\.float16"):
        q.to(torch.float16)
    with pytest.raises(ValueError, match=r"parts\[1\] has device meta"):
        mxcast.concatenate([q, moved])
    with pytest.raises(ValueError, match=r"parts\[1\] has framework NumPy"):
        mxcast.concatenate([q, mxcast.quantize(X, "nvfp4")])


@pytest.mark.parametrize("kind", KINDS)
def test_the_pytree_holds_every_buffer(kind, node):
    q = mxcast.quantize(to_torch(X), **KINDS[kind])
    copy = pytree.tree_map(torch.clone, {"q": q})["q"]
    assert_same(copy, q)
    assert (copy.data.dtype, copy.scale.dtype) == (q.data.dtype, q.scale.dtype)
    assert torch.equal(mxcast.dequantize(copy), mxcast.dequantize(q))
    for path, leaf in pytree.tree_flatten_with_path(q)[0]:
        assert leaf.data_ptr() == pytree.key_get(q, path).data_ptr()
        assert leaf.data_ptr() != pytree.key_get(copy, path).data_ptr()
    assert pytree.tree_structure(copy) == pytree.tree_structure(q)


def halve_floats(tree):
    return pytree.tree_map(lambda t: t.bfloat16() if t.is_floating_point() else t, tree)


def test_mixed_precision_passes_the_buffers_by(node):
    q = mxcast.quantize(to_torch(X), "nvfp4")
    assert_same(halve_floats([q])[0], q)
    numpys = mxcast.quantize(X, "nvfp4")
    assert pytree.tree_map_only(torch.Tensor, torch.clone, numpys).data is numpys.data


def test_compiled_code_traverses_and_returns_it(node):
    def step(x, w):
        x, w = halve_floats((x, w))
        return x @ mxcast.torch.dequantize(w).T, halve_floats(mxcast.torch.quantize(x, "nvfp4"))

    x, w = to_torch(X[:4]).float(), mxcast.quantize(to_torch(X), "nvfp4")
    y, q = torch.compile(step, fullgraph=True, backend="aot_eager")(x, w)
    assert torch.equal(y, step(x, w)[0])
    assert_same(q, step(x, w)[1])


def test_an_exported_program_takes_and_returns_it(node):
    class Requantize(torch.nn.Module):
        def forward(self, q):
            return mxcast.torch.quantize(mxcast.torch.dequantize(q), "mxfp8_e5m2")

    example, q = (mxcast.quantize(to_torch(x), "nvfp4") for x in (X, -2 * X))
    program = torch.export.export(Requantize(), (example,))
    assert_same(program.module()(q), Requantize()(q))


def test_it_is_one_leaf_until_the_program_asks():
    python("""
        import torch, mxcast, mxcast.torch
        from torch.utils._pytree import tree_leaves

        q = mxcast.quantize(torch.ones(1, 32), "mxfp8")
        assert tree_leaves({"q": q}) == [q]
        mxcast.torch.register_pytree()
        mxcast.torch.register_pytree()
        assert len(tree_leaves({"q": q})) == 2
    """)
