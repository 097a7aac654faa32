import pytest

from jaxprof import JaxprofError
from jaxprof.sources.notation import parse_input, parse_settings, parse_size


@pytest.mark.parametrize(
    "text",
    [
        "1x224x224x3",
        "1,224,224,3",
        "(1, 224, 224, 3)",
        "[1,224,224,3]",
        "1X224X224X3",
        "1×224×224×3",
        " 1 224 224 3 ",
        "1 x 224 x 224 x 3",
        "1*224*224*3",
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_input(text) == ((1, 224, 224, 3), "float32")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1x128:int32", ((1, 128), "int32")),
        ("(8,):bf16", ((8,), "bfloat16")),
        ("():jnp.float16", ((), "float16")),
        ("4:BOOL", ((4,), "bool")),
    ],
)
def test_dtypes(text, expected):
    assert parse_input(text) == expected


@pytest.mark.parametrize(
    "text", ["", "1x", "1xx3", "0x3", "-1x3", "1.5x3", "Nx3", "(1,3", "1x3:", "1x3:flaot"]
)
def test_bad_shapes(text):
    with pytest.raises(JaxprofError):
        parse_input(text)


def test_sizes():
    assert (parse_size("416"), parse_size("1024x2048")) == ((416,), (1024, 2048))


def test_settings_are_literals_or_text():
    pairs = [
        "train=false",
        "n=3",
        "rate=1e-3",
        "shape=(1, 2)",
        "act=gelu",
        "p=None",
        "dtype=jnp.bfloat16",
        "e=a=b",
    ]
    assert parse_settings(pairs, "--arg") == {
        "train": False,
        "n": 3,
        "rate": 0.001,
        "shape": (1, 2),
        "act": "gelu",
        "p": None,
        "dtype": "bfloat16",
        "e": "a=b",
    }
