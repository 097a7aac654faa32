from pathlib import Path

import jax
import pytest
from support.commands import NET, jaxprof, jaxprof_process, write
from support.tflite_models import dense_chain

MODELS = """
import flax.linen as nn
import jax.numpy as jnp

class Broken(nn.Module):
    def __call__(self, x):
        return {}["missing"]

class Needy(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.width)(x)

class Words(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Embed(9, 4)(tokens)

def square(x):
    return x @ x

def branches(x):
    return x if x.sum() > 0 else -x

def forgetful(x):
    jnp.sin(x)

def affine(params, x):
    return x @ params

def shape_only():
    return nn.Dense(2), (2, 3)

def no_model():
    return 3
"""

CASES = {
    "squeeznet": ["Unknown model", "Did you mean 'squeezenet'?"],
    "ResNet-50": ["Did you mean 'resnet50'?"],
    "nett.py:Net": ["no file nett.py", "Did you mean 'net.py'?"],
    "net.py:Nett": ["has no 'Nett'", "Did you mean 'Net'?"],
    "net.py": ["which object", "net.py:Net"],
    "no.such.package:Net": ["no module 'no.such.package'"],
    "syntax.py:Net": ["SyntaxError", "line 1"],
    "imports.py:Net": ["import absent_library", "Install 'absent_library'"],
    "exits.py:Net": ["SystemExit", "__main__"],
    "m.py:no_model": ["int, which is not a model"],
    "net.py:Net": ["needs an example input", "--input"],
    "net.py:Net --input 1x8xx3": ["Cannot read the input", "1x224x224x3"],
    "net.py:Net --input 1x8x8x3:flot32": ["Did you mean 'float32'?"],
    "net.py:Net --input absent.npy": ["absent.npy", "No such file"],
    "net.py:Net --input 1x3x32x32": ["NCHW", "--input 1x32x32x3"],
    "squeezenet --input 1x3x224x224": ["NCHW", "--input 1x224x224x3"],
    "mobilenetv2 --input 1x3x224x224": ["NCHW", "--input 1x224x224x3"],
    "tinyyolo --input 1x3x416x416": ["NCHW", "--input 1x416x416x3"],
    "squeezenet --size 12": ["too small", "--size"],
    "squeezenet --input 224x224x3": ["batch, height, width and channels", "1x227x227x3"],
    "m.py:affine --input 2x2": ["takes its weights as 'params'", "--weights"],
    "m.py:shape_only": ["with arrays as the inputs"],
    "squeezenet --call-arg train=Flase": ["train=False"],
    "tinyyolo --size 100": ["multiples of 32", "this --size"],
    "gpt --size 8x8": ["does not apply"],
    "m.py:Broken --input 4": ['m.py", line 7, in __call__', '{}["missing"]', "KeyError"],
    "m.py:Needy --input 4": ["--arg width=VALUE"],
    "m.py:Needy --input 4 --arg width=2": ["--call-arg train=False"],
    "m.py:Words --input 1x4": [":int32"],
    "m.py:square --input 2x3": ["x @ x", "2x3", "--input"],
    "m.py:square --input 2x2 --input 2x2": ["no more"],
    "m.py:square --input 2x2 --arg a=1 --arg a": ["name=value"],
    "m.py:branches --input 2": ["jax.jit"],
    "m.py:forgetful --input 2": ["no layers"],
    "squeezenet --arg depth=3": ["depth", "--arg"],
    "squeezenet --method encode": ["no method 'encode'"],
    "squeezenet --batch 0": ["batch of '0'"],
    "squeezenet --runs 0": ["--runs"],
    "squeezenet --top 0": ["--top"],
    "squeezenet --dtype int8": ["bfloat16"],
    "squeezenet --dtype float64": ["JAX_ENABLE_X64"],
    "squeezenet --weights absent.npz": ["no weights at absent.npz"],
    "squeezenet --weights net.py": [".safetensors"],
    "squeezenet --weights .": ["no Orbax checkpoint"],
    "squeezenet --device gpuu": ["Did you mean 'gpu'?"],
    "squeezenet --device cpu:9": ["no cpu:9"],
    "squeezenet --device tpu": ["no TPU", "jax[tpu]"],
    "squeezenet --logdir net.py/logs": ["log folder", "--no-save"],
    "squeezenet -o absent/out.csv": ["Cannot write absent/out.csv"],
    "squeezenet -o .": ["Cannot write"],
}


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    write("net.py", NET)
    write("m.py", MODELS)
    write("syntax.py", "def (")
    write("imports.py", "import absent_library")
    write("exits.py", "import sys; sys.exit(1)")


@pytest.mark.parametrize("arguments", CASES)
def test_a_short_message_and_exit_2_before_any_measuring(arguments, toy):
    result = jaxprof("layers", *arguments.split())
    assert (result.code, result.out) == (2, "")
    for text in CASES[arguments]:
        assert text in result.err
    assert "Traceback" not in result.err and "site-packages" not in result.err
    assert len(result.err.splitlines()) <= 12
    assert not Path("traces").exists() and toy.measured == []


@pytest.mark.parametrize("arguments", ["layers squeezenet --device gpu", "doctor gpu"])
def test_a_missing_gpu_is_not_swapped_for_the_cpu(arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if jax.default_backend() == "gpu" else {}
    result = jaxprof_process(*arguments.split(), **hidden)
    assert result.code == 2
    assert "finds no GPU" in result.err and "CUDA plugin" in result.err
    assert not Path("traces").exists()


def test_a_plugin_that_fails_is_quoted_without_its_traceback():
    write("site/jax_plugins/broken.py", "def initialize():\n    raise RuntimeError('no driver')")
    settings = {"PYTHONPATH": str(Path("site").resolve()), "CUDA_VISIBLE_DEVICES": ""}
    arguments = ["layers", "m.py:square", "--input", "2x2", "--runs", "1", "--device"]
    on_gpu, on_cpu = (jaxprof_process(*arguments, device, **settings) for device in ("gpu", "cpu"))
    assert (on_gpu.code, on_cpu.code) == (2, 0)
    assert "A plugin failed: no driver" in on_gpu.err
    assert "Traceback" not in on_gpu.err + on_cpu.err


def test_auto_says_when_it_passed_over_a_gpu_that_jax_cannot_use():
    write("bin/nvidia-smi", "")
    Path("bin/nvidia-smi").chmod(0o755)
    arguments = ["layers", "m.py:square", "--input", "2x2", "--runs", "1"]
    result = jaxprof_process(*arguments, PATH=str(Path("bin").resolve()), JAX_PLATFORMS="cpu")
    assert result.code == 0 and "This ran on the CPU" in result.err


def test_a_model_that_transposes_nchw_itself_is_left_in_peace():
    write(
        "t.py",
        NET.replace(
            "        x = nn.relu(", "        x = x.transpose(0, 2, 3, 1)\n        x = nn.relu("
        ),
    )
    result = jaxprof("summary", "t.py:Net", "--input", "1x3x32x32")
    assert (result.code, result.err) == (0, "")


def test_a_failure_while_running_exits_3():
    write(
        "late.py",
        "import jax\n"
        "def f(x):\n"
        "    return jax.pure_callback(lambda x: 1 / 0, jax.ShapeDtypeStruct(x.shape, x.dtype), x)",
    )
    result = jaxprof("layers", "late.py:f", "--input", "2")
    assert result.code == 3 and "error: The model failed on" in result.err


def test_a_failed_run_leaves_the_output_file_as_it_was():
    write("out.csv", "earlier")
    assert jaxprof("layers", "squeeznet", "-o", "out.csv").code == 2
    assert Path("out.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("show", "no saved runs"), ("show 2099", "neither a file nor a run"), ("show net.py", "JSON")],
)
def test_show_without_a_run(arguments, text):
    result = jaxprof(*arguments.split())
    assert result.code == 2 and text in result.err


@pytest.mark.parametrize("path", ["~no-such-user/file", "a" * 300], ids=["home", "long"])
@pytest.mark.parametrize("command", ["import", "models -o", "show", "show --logdir"])
def test_a_path_that_cannot_exist_is_the_users_mistake(command, path):
    result = jaxprof(*command.split(), path)
    assert result.code == 2 and "Traceback" not in result.err


@pytest.mark.parametrize(
    "words",
    [
        ["~nobody-has/net.py:Net"],
        ["~nobody-has/model.tflite"],
        ["tinyyolo", "--input", "~nobody-has/x.npy"],
        ["tinyyolo", "--weights", "~nobody-has/w.npz"],
    ],
)
def test_a_path_in_an_unknown_users_home_is_a_missing_file(words):
    done = jaxprof("summary", *words)
    assert done.code == 2 and "~nobody-has" in done.err


def test_too_many_layers_are_refused_before_any_is_compiled(monkeypatch, toy):
    monkeypatch.setattr("jaxprof.results.profile.MOST_LAYERS", 1)
    for model in ("tinyyolo", dense_chain(Path("a.tflite"))):
        done = jaxprof("layers", model)
        assert done.code == 2 and "layers, and the limit is 1." in done.err and toy.measured == []
