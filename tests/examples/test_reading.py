"""Examples as people keep them, and the figures that come from them. Nothing is converted."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from support.commands import forgetting_modules_in, write

from jaxprof.data.calibration import CalibrationData
from jaxprof.data.columns import open_columns
from jaxprof.data.dataset import Dataset
from jaxprof.data.labels import Labels
from jaxprof.data.preprocessing import InputType
from jaxprof.data.scoring import Scores
from jaxprof.errors import RequestError
from jaxprof.results.quality import examples_to_support, share_estimate

IMAGE = InputType("x", (1, 8, 8, 3), np.dtype("f4"))
IDS, MASK = (InputType(name, (2, 4), np.dtype("i4")) for name in ("ids", "mask"))


def pixels(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape or (12, 20, 3), np.uint8)


def save(path, picture, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
        path, **options
    )


def read(*given, preprocess=None, inputs=(IMAGE,)):
    with forgetting_modules_in(Path.cwd()):
        dataset = Dataset(open_columns(given, preprocess, inputs, "--data"))
    batches = list(dataset.batches(dataset.shuffled()))
    return dataset, [
        np.concatenate(each) for each in zip(*(x.arrays for x in batches), strict=True)
    ]


def test_a_folder_as_people_have_one_gives_what_a_clean_one_does():
    grey, see_through = pixels(1, 30, 9), pixels(3, 12, 20, 4)
    see_through[..., 3] = 255 * (see_through[..., 3] > 100)
    on_white = np.where(see_through[..., 3:], see_through[..., :3], 255)
    clean = [
        pixels(0),
        np.dstack([grey] * 3),
        pixels(2),
        on_white,
        pixels(4),
        np.dstack([grey] * 3),
    ]
    for number, array in enumerate(clean):
        save(f"clean/a/{number}.png", array)
    turned = Image.Exif()
    turned[0x0112] = 6
    save("real/a/0.PNG", clean[0])
    save("real/a/1.png", grey)
    save("real/a/2.TIFF", Image.fromarray(clean[2]).convert("CMYK"))
    save("real/a/3.png", see_through)
    save("real/a/4.png", np.rot90(clean[4]).copy(), exif=turned)
    save("real/a/5.png", grey.astype(np.uint16) * 257)
    save("real/.ipynb_checkpoints/0.png", clean[0])
    for name in (".DS_Store", "a/Thumbs.db", "a/._0.png", "notes.txt", "__MACOSX/a/0.png"):
        write(f"real/{name}", "no picture")
    Path("real/a/loop").symlink_to("..")
    save("whole.jpg", pixels(9, 99, 99, 3))
    Path("real/a/cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:2000])
    write("real/a/empty.jpg", "")

    (tidy, (expected,)), (real, (found,)) = read("clean"), read("real")
    np.testing.assert_array_equal(found, expected)
    assert len(found) == 6 and 0.5 < found.max() <= 1 and not list(tidy.warnings())
    (warning,) = real.warnings()
    assert "real/a/cut.jpg (" in warning.message and "real/a/empty.jpg (" in warning.message
    assert "8x8, RGB from 0 to 1" in real.columns[0].preprocessing


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / 0", "raised ZeroDivisionError at line 2, on pics/0.png"),
        ("np.zeros((3, 8, 8))", "gave 3x8x8 for pics/0.png, and the input is 1x8x8x3"),
        ("None", "gave no array"),
        ("picture.resize((8, 8))", "pics/0.png holds uint8"),
        ("np.full((8, 8, 3), np.nan)", "holds NaN"),
        ("np.random.rand(8, 8, 3)", "two different results"),
    ],
)
def test_a_bad_preprocessing_function_is_refused(body, words):
    save("pics/0.png", pixels(0))
    write("prep.py", f"import numpy as np\nf = lambda picture: {body}")
    with pytest.raises(RequestError, match=words):
        read("pics", preprocess="prep.py:f")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("none", "no file or folder none"),
        ("empty", "empty has no pictures"),
        ("broken", "No picture in broken can be read: broken/a.jpg"),
        ("cut.npy", "cut.npy is damaged"),
        ("cut.npz", "cut.npz is damaged"),
        ("nothing.npy", "is 0x8x8x3"),
        ("two.npz", "holds a, b, and the model takes 1 input"),
        ("short.npz", "3 examples, and labels that are 2"),
    ],
)
def test_bad_data_is_refused(name, words):
    good = np.ones((3, 8, 8, 3), "f4")
    write("empty/.DS_Store", "")
    write("broken/a.jpg", "text")
    np.save("cut.npy", good)
    np.save("nothing.npy", good[:0])
    np.savez("cut.npz", good)
    np.savez("two.npz", a=good, b=good)
    np.savez("short.npz", x=good, labels=[0, 1])
    for file in map(Path, ("cut.npy", "cut.npz")):
        file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(RequestError, match=words):
        read(name)


def test_arrays_reach_their_inputs_however_they_were_saved():
    ids = np.arange(20).reshape(5, 4)
    np.savez_compressed("all.npz", mask=-ids, names=list("abcde"), ids=ids, y=np.arange(5))
    np.save("ids.npy", np.asfortranarray(ids))
    np.save("mask.npy", (-ids).astype(">i8"))
    for given in (["all.npz"], ["ids.npy", "mask.npy"], [{"input_1": -ids, "input_0": ids}]):
        dataset, (first, second) = read(*given, inputs=(IDS, MASK))
        np.testing.assert_array_equal(first[:5], ids[dataset.shuffled()])
        np.testing.assert_array_equal(second, -first)
    with pytest.raises(RequestError, match="has 5 examples, and data has 4"):
        read("ids.npy", ids[:4], inputs=(IDS, MASK))
    _, (found,) = read(pixels(0, 2, 8, 8, 3), preprocess=lambda picture: np.asarray(picture) / 2)
    assert found.max() == pixels(0, 2, 8, 8, 3).max() / 2


def test_folders_become_classes_by_order_by_number_or_by_a_list():
    def classes_of(folder, count):
        labels = read(folder)[0].labels(count, 1)
        return [[of(0), of(1)] for of in labels.numberings.values()] or labels.why_none

    for path in ("words/cat", "words/dog", "numbers/10", "numbers/2"):
        save(f"{path}/a.png", pixels(0))
    assert classes_of("words", 2) == [[0, 1]] and classes_of("numbers", 20) == [[10, 2]]
    assert "2 folders, and the model 3 classes" in classes_of("words", 3)
    write("words/classes.txt", "dog a dog\nbird\ncat\n")
    assert classes_of("words", 3) == [[2, 0]]


def test_memory_does_not_grow_with_the_examples():
    wide = InputType("x", (1, 10_000), np.dtype("f4"))
    np.savez("all.npz", np.random.default_rng(0).random((500, 10_000), "f4"))
    tracemalloc.start()
    (stack,) = CalibrationData(["all.npz"]).batches_for([wide]).stacks
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(stack) == 500 and peak < 2e6  # They take 20 MB.


def test_the_figures_and_their_intervals_are_scipys():
    generator = np.random.default_rng(0)
    exact = generator.standard_normal((200, 5))
    found, labels = (
        exact + 0.3 * generator.standard_normal((200, 5)),
        generator.integers(5, size=200),
    )
    scores = Scores(Labels({"a list": labels.__getitem__}), str)
    for index in range(200):
        scores.add(index, [found[index]], [exact[index]])
    quality = scores.quality("data")
    for figure, ours, theirs in (
        (quality.agreement, found.argmax(1), exact.argmax(1)),
        (quality.accuracy, found.argmax(1), labels),
        (quality.float_accuracy, exact.argmax(1), labels),
    ):
        test = stats.binomtest(int((ours == theirs).sum()), 200)
        assert [*vars(figure).values()] == pytest.approx([test.statistic, *test.proportion_ci()])
    sizes = np.linalg.norm(exact, axis=1)
    cosines = (found * exact).sum(1) / sizes / np.linalg.norm(found, axis=1)
    interval = stats.ttest_1samp(cosines, 0).confidence_interval()
    assert [*vars(quality.cosine).values()] == pytest.approx([cosines.mean(), *interval])
    assert quality.worst.name == str((np.linalg.norm(found - exact, axis=1) / sizes).argmax())
    needed = examples_to_support(0.99)
    assert share_estimate(needed - 1, needed - 1).low < 0.99 <= share_estimate(needed, needed).low
