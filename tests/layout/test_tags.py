import pickle

import pytest

import jaxblock as jb
from tests import peers

FIELDS = ("dims", "padded_dims", "strides", "inner_blks", "inner_idxs")


def test_every_onednn_tag():
    cases = peers.load("onednn_tags")
    assert len(cases) == 1671
    for case in cases:
        layout = jb.Layout(case["tag"])
        desc = layout.describe(case["dims"])
        assert {f: list(getattr(desc, f)) for f in FIELDS} == {f: case[f] for f in FIELDS}, case
        assert (desc.size, desc.inner_nblks) == (case["size"], len(case["inner_blks"])), case
        assert layout.abstract == jb.Layout(case["abstract"]), case
        assert jb.Layout(desc.to_tag(layout.letters)).describe(desc.dims) == desc, case
        if min(desc.block_counts) > 1:
            assert desc.to_tag(layout.letters) == layout.tag, case


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("dnnl_nChw16c", "nChw16c"),
        ("dnnl::memory::format_tag::nChw8c", "nChw8c"),
        ("OIhw_4i16o4i", "OIhw4i16o4i"),
        ("NCHW", "nchw"),
        ("NHWC", "nhwc"),
        ("HWIO", "hwio"),
        ("OhwI24o", "Ohwi24o"),
        ("gIOhw2i8o16i2o", "gOIhw2i8o16i2o"),
    ],
)
def test_other_spellings(written, meant):
    assert jb.Layout(written) == jb.Layout(meant)
    assert jb.Layout(written).tag == meant


@pytest.mark.parametrize(
    ("tag", "letters"),
    [("nhwc", "nchw"), ("hwigo", "goihw"), ("io", "oi"), ("ntc", "tnc"), ("ldgoi", "ldigo")],
)
def test_letters_are_in_logical_order(tag, letters):
    assert jb.Layout(tag).letters == letters


def test_tags_that_onednn_does_not_list():
    assert jb.Layout("hwC5c").physical_shape((7, 2, 3)) == (2, 3, 2, 5)
    assert jb.Layout("Lkjihgfedcba3l").physical_shape((2,) * 11 + (4,)) == (2,) * 12 + (3,)


def test_a_misnamed_alias_is_never_written():
    desc = jb.Layout("aCBde2c8b16c2b").describe((2, 40, 70, 2, 2))
    assert jb.Layout(desc.to_tag("goihw")).describe(desc.dims) == desc


@pytest.mark.parametrize(
    ("tag", "fix"),
    [
        ("nchw16c", "write 'nChw16c'"),
        ("NCHW16c", "write 'nChw16c'"),
        ("nChw16C", "write 'nChw16c'"),
        ("nChw", "write 'nchw'"),
        ("nChw0c", "positive size, such as '16c'"),
        ("nnhw", "names dimension n twice; name each dimension once"),
        ("nChw8o", "block one of n, c, h, w"),
        ("abd", "none left out"),
        ("nchq", "take the letters from"),
        ("abcdefghijklm", "at most 12"),
        ("nChw16", "as in 'nhwc' or 'nChw16c'"),
        ("", "not a layout tag"),
        ("dnnl_format_tag_any", "pass the one that oneDNN chose"),
    ],
)
def test_a_bad_tag_gets_its_fix(tag, fix):
    with pytest.raises(ValueError, match=fix) as error:
        jb.Layout(tag)
    assert repr(tag) in str(error.value)


def test_a_wrong_rank_or_type_gets_its_fix():
    with pytest.raises(
        ValueError, match=r"give the sizes of \(n, c, h, w\), or use a tag of rank 3"
    ):
        jb.Layout("nChw8c").describe((1, 2, 3))
    with pytest.raises(TypeError, match="a tag such as 'nChw16c'"):
        jb.Layout(16)


def test_a_layout_is_a_value():
    layout = jb.Layout("nChw8c")
    assert {layout: 1}[pickle.loads(pickle.dumps(layout))] == 1
    assert layout == jb.Layout(layout) != layout.abstract
    assert (str(layout), repr(layout)) == ("nChw8c", "Layout('nChw8c')")
    with pytest.raises(AttributeError):
        layout.blocks = ()
