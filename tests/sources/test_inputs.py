import io
from pathlib import Path

import jax
import numpy as np
import pytest
from support.tracing import traced

from jaxprof import JaxprofError
from jaxprof.sources.inputs import Inputs, read_input


def shapes(inputs):
    return [x.shape for x in inputs.shapes]


def of(*given):
    return Inputs.of(
        [np.zeros(shape) if isinstance(shape, tuple) else shape for shape in given], {}
    )


def test_batch_leaves_masks_scalars_and_keys_alone():
    inputs = of((2, 5, 8), (2, 5), (5, 5), (), jax.random.PRNGKey(0)).with_batch(7)
    assert shapes(inputs) == [(7, 5, 8), (7, 5), (5, 5), (), (2,)]


def test_real_data_is_repeated_to_fill_a_batch():
    (data,) = of(np.array([[1], [2]])).with_batch(5).data()
    assert data.ravel().tolist() == [1, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("given", "size", "expected"),
    [
        ([(1, 8, 8, 3)], (16,), [(1, 16, 16, 3)]),
        ([(1, 3, 8, 8)], (16, 32), [(1, 3, 16, 32)]),
        ([(1, 5, 8), (1, 1, 5, 5), (5, 5)], (7,), [(1, 7, 8), (1, 1, 7, 7), (7, 7)]),
        ([(1, 5), (1, 5), (1, 9)], (7,), [(1, 7), (1, 7), (1, 9)]),
    ],
)
def test_size(given, size, expected):
    assert shapes(of(*given).with_size(size)) == expected


@pytest.mark.parametrize("array", [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i4")])
def test_npy_files_give_real_data(array):
    np.save("x.npy", array)
    np.testing.assert_array_equal(jax.device_put(read_input("x.npy")), array)


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"1,2,3",
        saved(np.ones(99))[:-9],
        saved(np.array(["a"])),
        saved(np.array([{}])),
        saved(np.ones(0)),
    ],
    ids=["empty", "text", "cut", "strings", "pickle", "no-elements"],
)
def test_bad_npy_files(content):
    Path("x.npy").write_bytes(content)
    with pytest.raises(JaxprofError, match=r"x\.npy"):
        read_input("x.npy")


def test_an_input_of_one_value_counts_as_made_up():
    ones = np.ones((2, 3), "float32")
    assert traced(lambda x: -x, ones.cumsum(1)).random == []
    assert traced(lambda x: -x, ones).random == ["inputs"]
