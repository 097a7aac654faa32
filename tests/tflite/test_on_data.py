"""`layers`, `convert` and `tune` on --data, held to what a plain interpreter gives."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from support.commands import jaxprof as command
from support.commands import write
from support.samples import sample

import jaxprof
from jaxprof.backends.tflite.flatbuffer.model_file import Graph, read_model
from jaxprof.data.labels import folder_labels
from jaxprof.results.quality import share_estimate
from jaxprof.tuning import choosing, search
from jaxprof.tuning.bench import Effort

pytestmark = pytest.mark.one_python

WEIGHTS = np.random.default_rng(0).standard_normal((48, 3), "f4")
WEIGHTS -= WEIGHTS.mean(0)
LINEAR = """
import numpy as np
def make():
    weights = np.load("weights.npy")
    return (lambda x: x.reshape(len(x), -1) @ weights), np.zeros((4, 4, 4, 3), "f4")
"""
# int8 rounds all but one channel away between `spike` and `undo`.
OUTLIER = """
import flax.linen as nn, jax, numpy as np

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32, name="spike")(nn.Dense(32, name="first")(x))
        return nn.Dense(4, name="last")(nn.relu(nn.Dense(32, name="undo")(nn.relu(x))))

def make():
    x = np.zeros((1, 32), "f4")
    weights = jax.tree.map(np.array, Net().init(jax.random.key(0), x))
    weights["params"]["spike"]["kernel"][:, 0] *= 100
    weights["params"]["undo"]["kernel"][0] /= 100
    return (lambda x: Net().apply(weights, x)), x
"""


def classes_in_interpreter(file, batches):
    runner = Interpreter(str(file)).get_signature_runner()
    detail = runner.get_input_details()["input_0"]
    scale, zero = detail["quantization"]
    fed = np.clip(np.round(batches / scale) + zero, -128, 127) if scale else batches
    outputs = [runner(input_0=x.astype(detail["dtype"]))["output_0"] for x in fed]
    return np.concatenate(outputs).argmax(-1)


def test_convert_and_layers_judge_a_model_and_its_file_on_every_picture():
    write("net.py", LINEAR)
    np.save("weights.npy", WEIGHTS)
    pixels = np.random.default_rng(1).integers(0, 256, (303, 4, 4, 3), np.uint8)
    images = pixels / np.float32(255)
    in_float = (images.reshape(-1, 48) @ WEIGHTS).argmax(-1)
    labels = np.where(np.arange(303) % 5, in_float, (in_float + 1) % 3)
    for number, (array, label) in enumerate(zip(pixels, labels, strict=True)):
        Path(f"pics/{'abc'[label]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(f"pics/{'abc'[label]}/{number}.png")
    write("pics/a/broken.jpg", "text")

    options = "--quantize=int8", "--data=pics"
    done = command("convert", "net.py:make", *options, "-o", "net.tflite")
    assert done.code == 0 and "pics/a/broken.jpg" in done.err, done.err
    found = classes_in_interpreter("net.tflite", np.resize(images, (76, 4, 4, 4, 3)))[:303]
    agreement, accuracy = np.mean(found == in_float), np.mean(found == labels)
    assert 0.9 < agreement < 1
    assert f"Agreement: {agreement:.1%} (95% interval" in done.out
    assert f"Accuracy: {accuracy:.1%} (" in done.out and "against 79.9% (" in done.out
    assert "303 examples of pics" in done.out and "also calibrated on 100 of them" in done.out
    assert "default preprocessing" in done.out

    quick = "--device=tflite", "--runs=1", "--no-in-model", "--format=csv"
    row = command("layers", "net.py:make", *options, *quick).rows[0]
    assert float(row["agreement"]) == pytest.approx(agreement, abs=1e-6)
    assert float(row["agreement_low"]) < agreement < float(row["agreement_high"])
    table = " ".join(command("show").out.split())
    assert "RGB from 0 to 1" in table and f"Agreement {agreement:.1%}" in table
    row = command("layers", "net.tflite", "--data=pics", *quick).rows[0]
    assert float(row["accuracy"]) == pytest.approx(accuracy, abs=1e-6) and not row["agreement"]
    done = command("layers", "net.tflite", "--data=pics/a", *quick)
    assert done.code == 2 and "--data needs labels" in done.err


def test_narrow_ranges_clip_a_rare_value_inside_the_model_and_none_at_its_ends():
    data = np.random.default_rng(0).standard_normal((400, 64), "f4")
    data[7] *= 10
    weights = np.random.default_rng(1).standard_normal((64, 512), "f4")
    hidden = np.maximum(data @ weights, 0)

    def model(x):
        return (x @ weights).clip(0) @ weights.T

    for ranges, most in (("percentile", 0.8), ("least-error", 0.98)):
        options = {"quantize": "int8", "ranges": ranges, "calibration": data}
        jaxprof.convert(model, data[:1], output="net.tflite", **options)
        graph = Graph(read_model(Path("net.tflite")).model)
        tensors = graph.subgraph.inputs[0], graph.reads(graph.ops[-1])[0], graph.subgraph.outputs[0]
        first, inner, last = (255 * graph.quantization(tensor)[0] for tensor in tensors)
        assert [first, last] == pytest.approx([np.ptp(data), np.ptp(model(data))], rel=1e-3)
        assert np.quantile(hidden, 0.999) < inner < most * hidden.max()


@pytest.fixture
def outlier(monkeypatch, only_experiments):
    monkeypatch.setattr(search, "_SCREENING", Effort(3, 0, wants_layers=False))
    monkeypatch.setattr(choosing, "_CONFIRMING", Effort(3, 0, wants_layers=False))
    only_experiments("tflite", "quantization")
    write("net.py", OUTLIER)
    np.save("data.npy", np.random.default_rng(0).standard_normal((600, 32), "f4"))
    options = "--device=tflite --quantize=int8 --data=data.npy --runs=1 --no-in-model"
    return ["tune", "net.py:make", *options.split()]


def test_tune_writes_a_file_that_meets_the_agreement_on_examples_that_it_never_saw(outlier):
    done = command(*outlier, "--min-agreement=90%", "-o", "best.tflite", "--format=json")
    assert done.code == 0, done.err + done.out
    result = json.loads(done.out)
    best, stated = result["best"], result["best"]["quality"]
    assert result["original"]["quality"]["agreement"]["value"] < 0.9 <= stated["agreement"]["value"]
    assert (stated["examples"], stated["is_held_out"], stated["calibrated"]) == (300, True, 0)
    changes = [each["change"] for each in result["candidates"]]
    assert "spike" in best["change"] and "first" not in best["change"]
    for words in ("percentile ranges", "least-error ranges", "in float", "in 16 bits"):
        assert any(words in change for change in changes), changes

    exec(OUTLIER, scope := {})
    unseen = np.random.default_rng(1).standard_normal((2000, 1, 32), "f4")
    in_float = np.argmax(scope["make"]()[0](unseen[:, 0]), -1)
    agreement = np.mean(classes_in_interpreter("best.tflite", unseen) == in_float)
    assert stated["agreement"]["low"] <= agreement <= stated["agreement"]["high"]
    convert = shlex.split(best["lines"].splitlines()[0])
    assert command(*convert[1:]).code == 0
    assert Path(convert[-1]).read_bytes() == Path("best.tflite").read_bytes()


def test_no_file_is_written_that_fails_on_the_held_out_examples(outlier, monkeypatch):
    run_trial, judged = search.Search.run_trial, []

    def unlucky(self, change, effort):
        trial = run_trial(self, change, effort)
        if not effort.is_final:
            return trial
        judged.append(change.words)
        return replace(trial, quality=replace(trial.quality, agreement=share_estimate(240, 300)))

    monkeypatch.setattr(search.Search, "run_trial", unlucky)
    done = command(*outlier, "--min-agreement=90%", "-o", "best.tflite", "--format=json")
    assert done.code == 1 and not json.loads(done.out)["best"], done.err
    assert any("spike" in words for words in judged) and not Path("best.tflite").exists()


def test_examples_that_were_calibrated_on_or_are_copies_cannot_confirm_a_limit(outlier):
    data = np.load("data.npy")
    np.save("data.npy", np.concatenate([data[:100]] * 9))
    np.save("calibration.npy", data[:70])
    done = command(*outlier, "--min-agreement=95%", "--calibration=calibration.npy")
    assert done.code == 2 and "takes 72 that the search does not see" in " ".join(done.err.split())
    assert "leaves 30." in " ".join(done.err.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("tune squeezenet --device=tflite --min-agreement=99%", "needs examples"),
        ("tune squeezenet --data=x --min-agreement=99%", "applies only to TFLite"),
        ("tune squeezenet --min-agreement=100%", "No number of examples"),
        ("tune squeezenet --min-agreement=99", "cannot be '99'"),
        ("convert squeezenet -o a.tflite --preprocess=a.py:f", "--preprocess is for pictures"),
        ("convert squeezenet -o a.tflite --data=x --preprocess=a.py", "a file and a function"),
        ("convert squeezenet -o a.tflite --ranges=percentile", "is for an int8 model"),
        ("convert squeezenet -o a.tflite --keep-int16=conv1", "is for an int8 model"),
    ],
)
def test_options_that_could_not_work_are_refused(words, cause):
    done = command(*words.split())
    assert done.code == 2 and cause in done.err


@pytest.mark.parametrize("verb", ["convert", "summary"])
def test_no_output_overwrites_the_models_files(verb):
    write("net.py", LINEAR)
    np.save("weights.npy", WEIGHTS)
    for name in ("net.py", "weights.npy"):
        before = Path(name).read_bytes()
        done = command(verb, "net.py:make", "-o", name)
        assert done.code == 2 and "would overwrite" in done.err
        assert Path(name).read_bytes() == before


def test_the_parts_of_a_data_set_are_not_taken_for_classes():
    labels = folder_labels(Path(), [f"{part}/cat/1.png" for part in ("Train", "val", "test")], 3)
    assert not labels.numberings and "splits of a data set" in labels.why_none
    assert folder_labels(Path(), ["train/1.png", "truck/1.png"], 2).numberings


def test_labels_that_cannot_be_used_or_seem_wrong_are_explained():
    x = (np.random.default_rng(0).integers(0, 256, (40, 48)) / 255 - 0.4).astype("f4")
    data = {"x": x, "labels": ((x @ WEIGHTS).argmax(-1) + 1) % 3}
    nearly = np.nextafter(x, np.float32(1))
    options = {"output": "net.tflite", "quantize": "int8", "calibration": nearly, "data": data}
    made = jaxprof.convert(lambda x: x @ WEIGHTS, x[:1], **options)
    assert "low-accuracy" in [each.code for each in made.warnings]
    assert "also calibrated on" in str(made)
    made = jaxprof.convert(lambda x: x @ WEIGHTS[:, :1], x[:1], **options)
    assert "threshold is unknown" in str(made)


def test_a_file_that_this_runtime_cannot_load_is_no_crash_with_data():
    np.savez("data.npz", x=np.zeros((2, 96, 96, 1), "i1"), labels=[0, 1])
    done = command("layers", str(sample("tflite/tflm_person_detect.tflite")), "--data=data.npz")
    assert done.code == 2 and "cannot load the model" in done.err
