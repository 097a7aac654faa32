"""This machine's caches, which hold the user's weights."""

from pathlib import Path

from jaxprof.cache_folder import cache_folder


def test_each_cache_is_private_and_the_users_folder_around_it_keeps_its_mode(monkeypatch):
    Path("caches/xla").mkdir(parents=True)
    for name in ("caches", "caches/xla"):
        Path(name).chmod(0o755)
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "caches")
    folders = cache_folder("xla"), cache_folder("tflite"), Path("caches")
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700, 0o755]


def test_the_usual_folder_is_closed_with_all_the_caches_in_it(monkeypatch, tmp_path):
    Path("jaxprof").mkdir()
    Path("jaxprof").chmod(0o755)
    monkeypatch.delenv("JAXPROF_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder("xla").parent.stat().st_mode & 0o777 == 0o700
