"""A cache entry with other bytes of the same size is made again."""

from pathlib import Path
from types import SimpleNamespace

from support.runs import small_run

from jaxprof.backends.peaks import peaks_for
from jaxprof.cache_folder import ensure_entry


def test_an_entry_is_made_once_and_again_when_a_file_is_changed_or_gone():
    made, entry = [], Path("entry").absolute()

    def make(folder):
        made.append(folder)
        (folder / "a.whl").write_text("right"), (folder / "b.whl").write_text("right")

    damages = (lambda file: file.write_text("wrong"), Path.unlink)
    ensure_entry(entry, make), ensure_entry(entry, make)
    for count, damage in enumerate(damages, start=2):
        damage(entry / "b.whl")
        ensure_entry(entry, make)
        assert len(made) == count and (entry / "b.whl").read_text() == "right"
    assert [path.name for path in Path().iterdir()] == ["entry"]


def test_a_peak_with_a_changed_digit_is_measured_again(monkeypatch):
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "cache")
    rates = iter([1e12, 2e12])
    kernels = SimpleNamespace(identity=[], least_size=2**20, bytes_per_s=lambda size: next(rates))

    def peak():
        return peaks_for(small_run().cases[0], kernels, print).bandwidths[0].bytes_per_s

    assert peak() == peak() == 1e12
    (file,) = Path("cache").rglob("rates.json")
    file.write_text(file.read_text().replace("1000", "9000"))
    assert peak() == 2e12
