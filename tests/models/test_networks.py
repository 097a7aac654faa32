import importlib
import re
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from support.samples import sample
from support.tracing import (
    arrays_of,
    assert_faithful,
    case_of,
    quick_jit,
    rows_of,
    traced,
    weights_of,
)

from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.tracing.static_case import static_case

pytestmark = pytest.mark.xdist_group("built-in networks")
# Each network is traced once as it comes.
default_trace = cache(traced)

PARAMETERS = {
    "squeezenet": 1_248_424,
    "vgg16": 138_357_544,
    "googlenet": 13_378_280,
    "tinyyolo": 15_858_717,
    "resnet50": 25_557_032,
    "mobilenetv2": 3_504_872,
    "vit": 22_050_664,
    "gpt": 124_439_808,
}


def default_rows(name):
    return {row.layer: row for row in static_case(default_trace(name)).rows}


def published(name):
    return sample(f"published/{name}").read_text()


def channels_first(shape):
    return [shape[0], shape[3], shape[1], shape[2]] if len(shape) == 4 else shape


@pytest.mark.parametrize("name", BUILT_INS)
def test_layers_reproduce_the_network(name):
    prepared = default_trace(name)
    network = getattr(importlib.import_module(f"jaxprof.models.{name}"), BUILT_INS[name].class_name)
    arrays = arrays_of(prepared)
    weights, (x,) = weights_of(prepared, arrays), prepared.inputs.data()
    if issubclass(network, nnx.Module):
        model = nnx.eval_shape(lambda: network(rngs=nnx.Rngs(0)))
        nnx.update(model, *weights.values())
        model.eval()
        structure, state = nnx.split(model)
        expected = quick_jit(lambda state, x: nnx.merge(structure, state)(x))(state, x)
    else:
        expected = quick_jit(network().apply)(weights, x)

    assert BUILT_INS[name].parameters == PARAMETERS[name]
    assert BUILT_INS[name].framework == prepared.model.framework
    assert_faithful(prepared, expected, PARAMETERS[name], arrays=arrays)
    # Random weights must not let the signal die: every output would then be alike.
    assert all(np.std(out) > 0.01 * np.abs(out).mean() for out in jax.tree.leaves(expected))


def test_the_networks_import_nothing_from_jaxprof():
    files = list((Path(__file__).parents[2] / "models").glob("[a-z]*.py"))
    assert {file.stem for file in files} == set(BUILT_INS)
    assert not [file for file in files if "jaxprof" in file.read_text()]


def test_squeezenet_has_caffes_layers_in_order():
    lines = re.findall(r"^(\d\d): (\S+) forward", published("ck_squeezenet_jetson_tx1.txt"), re.M)
    idle = ("input", "drop9")
    caffe = [name for _, name in sorted(lines) if name not in idle and "_split" not in name]
    assert list(default_rows("squeezenet")) == caffe


def test_squeezenet_has_65_layers_of_which_47_differ():
    layers = default_trace("squeezenet").graph.layers
    assert (len(layers), len({layer.piece.signature for layer in layers})) == (65, 47)


def test_vgg16_has_mlmodelscopes_shapes():
    lines = re.findall(r"\t(\w+)\t\[([\d,]+)\]", published("mlmodelscope_vgg16.txt"))
    kinds = {"Convolution": "conv", "Activation": "relu", "Pooling": "max_pool"}
    expected = [
        (kinds.get(kind, "dense"), [int(n) for n in shape.split(",")])
        for kind, shape in lines
        if kind != "Dropout"
    ]
    rows = default_rows("vgg16")
    ours = [(row.kind, channels_first(row.input_shapes[0])) for row in rows.values()]
    # There the first dense layer flattens its own input.
    at = list(rows).index("flatten")
    assert [*ours[:at], ("dense", ours[at][1]), *ours[at + 2 :]] == expected


def test_vgg16_has_deeppools_shapes():
    shapes = re.findall(r"\}\[128\]\[?([\d,]+)", published("deeppool_vgg16_a100.txt"))
    rows = [row for row in case_of("vgg16", batch="128").rows if row.kind != "relu"]
    assert [channels_first(row.input_shapes[0]) for row in rows] == [
        [128, *map(int, shape.split(","))] for shape in shapes
    ]


def test_googlenet_has_bodas_flops_bytes_and_names():
    text = published("boda_googlenet.txt")
    scale = {"K": 1e3, "M": 1e6, "G": 1e9}
    pattern = r"^(\S+) FWD ([\d.]+)([KMG])F ([\d.]+)([KMG])B"
    expected = {
        name: pytest.approx((float(flops) * scale[f_unit], float(moved) * scale[b_unit]))
        for name, flops, f_unit, moved, b_unit in re.findall(pattern, text, re.M)
    }
    rows = rows_of("googlenet", size="1024x2048")
    ours = {
        name: (float(f"{row.flops:.3g}"), float(f"{row.bytes:.3g}"))
        for name, row in rows.items()
        if row.kind == "conv"
    }
    assert len(ours) == 64
    assert list(ours) == list(expected)
    assert ours == expected

    timed = {name for name in re.findall(r"% (\S+)$", text, re.M) if "__" not in name}
    assert {name for name in rows if not name.startswith("relu_")} == timed - {"func_name"}


@pytest.mark.parametrize(
    ("size", "cells"), [("416", [13, 13]), ("32", [1, 1]), ("64x832", [2, 26])]
)
def test_tinyyolo_has_the_published_nodes(size, cells):
    nodes = dict.fromkeys(re.findall(r"Node '(\w+)'", published("onnx_nodes_tinyyolo.txt")))
    rows = rows_of("tinyyolo", size=size)
    assert list(rows) == list(nodes) and len(rows) == 24
    assert rows["convolution8"].output_shapes == [[1, *cells, 125]]


@pytest.mark.parametrize("name", BUILT_INS)
def test_names_do_not_change_with_batch_size_or_dtype(name):
    changed = case_of(name, batch="3", size="256", dtype="bfloat16")
    assert [row.layer for row in changed.rows] == list(default_rows(name))
    assert changed.warnings == []
