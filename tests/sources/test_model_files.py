"""Which of the user's files a model needs."""

import os
import sys
from pathlib import Path

import pytest
from support.commands import write

from jaxprof.errors import RequestError
from jaxprof.sources.files.privacy import Reason
from jaxprof.sources.files.upload import files_of
from jaxprof.sources.model_spec import ModelSpec

NET = """
import importlib, json, numpy, shared_code
from pathlib import Path
from . import layers
from ..tools.names import NAME

def make():
    import lazy
    importlib.import_module("plugin")
    open(".env"), open("/etc/passwd.conf"), open("../outside.txt")
    return Path(__file__).parent / "configs" / "small.yaml", "vocabulary.txt"

if __name__ == "__main__":
    import training
    open("data.npy")
"""
NEEDED = {
    *("app/__init__.py", "app/nets/__init__.py", "app/nets/net.py", "app/nets/layers.py"),
    *(
        "app/tools/names.py",
        "app/nets/configs/small.yaml",
        "lazy.py",
        "plugin.py",
        "vocabulary.txt",
    ),
    "../elsewhere/shared_code.py",
}


@pytest.fixture(autouse=True)
def project(in_scratch_folder, monkeypatch):
    """Its own folder is private, as a home folder often is, which says nothing of its files."""
    umask = os.umask(0o022)
    Path("project").mkdir(0o700)
    monkeypatch.chdir("project")
    yield
    os.umask(umask)


def names(model, *extra):
    return set(map(os.path.relpath, files_of(model, extra).files))


def held_back(model, *extra):
    return {os.path.relpath(path): why for path, why in files_of(model, extra).held_back.items()}


@pytest.mark.parametrize("target", ["app/nets/net.py:make", "app.nets.net:make"])
def test_its_imports_and_the_files_that_it_names_and_no_others(target, tmp_path, monkeypatch):
    for name in (*NEEDED, ".env", "../outside.txt", "training.py", "data.npy", "app/other.py"):
        write(name, "")
    write("app/nets/net.py", NET)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    assert names(ModelSpec(target)) == NEEDED


def test_of_a_folder_of_checkpoints_only_the_latest_goes_and_nothing_hidden(monkeypatch):
    for name in ("1/_METADATA", "20/_METADATA", "20/w/.zarray", "20/.git/x", "more/.env", "more/a"):
        write(f"ckpt/{name}", "")
    model = ModelSpec("squeezenet", weights="ckpt", input_texts=["host:ckpt/more/a.npy"])
    assert names(model, "ckpt/more") == {"ckpt/20/_METADATA", "ckpt/20/w/.zarray", "ckpt/more/a"}
    monkeypatch.setenv("HOME", str(Path("ckpt").absolute()))
    with pytest.raises(RequestError, match="whole home folder"):
        names(model, ".")


HARMLESS = ["config.json", "tokenizer.json", "cls_token.npy", "keypoints.txt", "linked.json"]
PRIVATE = {
    "mine.json": Reason.PRIVATE,
    "team.json": Reason.PRIVATE,
    "closed/a.json": Reason.PRIVATE,
    "to_mine.json": Reason.PRIVATE,
    ".env": Reason.HIDDEN,
    ".aws/a.json": Reason.HIDDEN,
    "to_hidden.json": Reason.HIDDEN,
    "to_hidden_folder/a.json": Reason.HIDDEN,
    "service-account.json": Reason.CREDENTIAL,
    "hf_token.txt": Reason.CREDENTIAL,
    "server.pem": Reason.CREDENTIAL,
    "secrets/a.json": Reason.CREDENTIAL,
    "project-1234.json": Reason.CREDENTIAL,
    "to_credential.json": Reason.CREDENTIAL,
    "out.json": Reason.LINK_OUT,
    "out_folder/a.json": Reason.LINK_OUT,
    "by_two_links.json": Reason.LINK_OUT,
}


@pytest.fixture
def private_files():
    links = {
        "linked.json": "config.json",
        "to_mine.json": "mine.json",
        "to_hidden.json": ".env",
        "to_hidden_folder": ".aws",
        "to_credential.json": "server.pem",
        "out.json": "../outside/a.json",
        "out_folder": "../outside",
        "by_two_links.json": "out_folder/a.json",
    }
    for name in (*HARMLESS, *PRIVATE, "../outside/a.json"):
        if Path(name).parts[0] not in links:
            write(name, "made up")
    for name, target in links.items():
        Path(name).symlink_to(target)
    write("project-1234.json", '{"k": "-----BEGIN PRIVATE KEY-----made up"}')
    for name, mode in {"mine.json": 0o600, "team.json": 0o640, "closed": 0o700}.items():
        Path(name).chmod(mode)


def test_a_private_file_that_the_source_names_goes_only_if_send_names_it(private_files):
    write("net.py", f"def unused():\n    return {[*HARMLESS, *PRIVATE, '../outside/a.json']}")
    model = ModelSpec("net.py:net")
    assert names(model) == {"net.py", *HARMLESS}
    assert held_back(model) == PRIVATE | {"../outside/a.json": Reason.OUTSIDE}
    assert names(model, *PRIVATE) >= PRIVATE.keys() and not held_back(model, *PRIVATE)
    assert "out.json" in names(model, "../outside/a.json")


def test_a_private_file_in_an_argument_is_held_back(private_files):
    write("net.py", "")
    write("../outside/.netrc", "")
    given = [*HARMLESS, *PRIVATE, "../outside/a.json", "../outside/.netrc"]
    model = ModelSpec("net.py:net", call_args=dict(enumerate(given)))
    assert names(model) == {"net.py", *HARMLESS, "../outside/a.json"}
    assert held_back(model) == PRIVATE | {"../outside/.netrc": Reason.HIDDEN}


def test_a_folder_goes_without_what_is_private_in_it(private_files):
    write("sub/a.txt", "")
    for name, target in {"same": "sub", "sub/circle": ".."}.items():
        Path(name).symlink_to(target)
    model = ModelSpec("squeezenet")
    assert names(model, ".") == {*HARMLESS, "sub/a.txt", "same/a.txt"}
    assert held_back(model, ".") == {Path(name).parts[0]: why for name, why in PRIVATE.items()}
    assert names(model, "out_folder") == {"out_folder/a.json"}
    assert names(model, "out_folder/../outside/a.json") == {"../outside/a.json"}


def test_a_private_module_is_held_back_too():
    for name in ("token.py", "mine.py", "api_keys.py", "../outside/code.py"):
        write(name, "")
    write("net.py", "import token, mine, api_keys, shared.code")
    Path("mine.py").chmod(0o600)
    Path("shared").symlink_to("../outside")
    model = ModelSpec("net.py:net")
    assert names(model) == {"net.py", "token.py"}
    assert held_back(model).keys() == {"mine.py", "api_keys.py", "shared/code.py"}
    assert "shared/code.py" in names(model, "shared")


def test_running_from_the_home_folder_does_not_make_it_the_project(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write("app/net.py", "open('notes.txt')")
    write("letters/a.txt", "")
    Path("app/notes.txt").symlink_to("../letters/a.txt")
    assert held_back(ModelSpec("app/net.py:net")) == {"app/notes.txt": Reason.LINK_OUT}


HASH = "9fceb02d0ae598e95dc970b74767f19372d61af8"
TOKEN = "hf_" + "MadeUp0" * 5
CREDENTIALS = {
    "user.json": '{"type":"user","client_secret":"madeup","refresh_token":"1//madeup"}',
    "db.yaml": "db:\n  host: here\n  password: made-up # rotate it\n",
    "flat.yaml": "db: {host: here, password: madeup}\n",
    "pin.ini": "[db]\npassword = 123456\n",
    "db.toml": 'url = "postgres://me:madeup@db/runs"',
    "service.xml": "<login><password>madeup</password></login>",
    "logins.txt": "machine here\n  login me\n  password madeup\n",
    "bot.yaml": "token: madeup12:madeup34",
    "tracker.yaml": f"key: {HASH}",
    "tracker.txt": f"{HASH}\n",
    "setup.sh": f"huggingface-cli login {TOKEN}\n",
    "settings.py": 'API_KEY = "madeup"',
    **dict.fromkeys(["token.pickle", "prod.env.local", "keys.py"], "made up"),
}
ORDINARY = {
    "hub.json": f'{{"_commit_hash": "{HASH}", "cache_key": "{HASH}", "image_start_token": 255999}}',
    "train.yaml": "key: image\nmonitor_key: val_top5_accuracy\nuse_auth_token: true\nrun: sk-16\n",
    "template.yaml": "password: ${oc.env:PW}\napi_key: ''\nhf_token: HF_TOKEN\nurl: a://b:$PW@c\n",
    "vocab.json": '{"the": 0, "password": 20786, "secret": 3, "token": 119204, "pwd": 7}',
    "special.json": '{"boi_token": "<start_of_image_1>", "token": "internationalization"}',
    "labels.yaml": "secretary: bird\npassword: mot de passe\n",
    "merges.txt": "IHRoZXJlZm9yZVF1aWNrbHk5OQ== 0\nQUtJQUJDREVGR0hJSktMTU5PUA== 1\n",
    "commit.txt": f"{HASH}\n",
    "sums.txt": f"{HASH}  w.npz\n",
    "train.py": "key = split(key)\npassword = args.password\nlogin(api_key=api_key)\n",
    "id_to_token.json": '{"0": "the"}',
    "idx2token.pkl": "",
    "tokens.txt": "the 0\npassword 1\n",
}


def test_a_file_that_is_only_named_is_judged_by_its_contents_too():
    for name, text in (CREDENTIALS | ORDINARY).items():
        write(name, text)
    write("net.py", f"def unused():\n    return {[*CREDENTIALS, *ORDINARY]}")
    assert held_back(ModelSpec("net.py:net")) == dict.fromkeys(CREDENTIALS, Reason.CREDENTIAL)
    write("net.py", "import keys, settings")
    assert names(ModelSpec("net.py:net")) == {"net.py", "keys.py"}


def test_under_a_strict_umask_only_names_and_contents_hold_a_file_back():
    os.umask(0o077)
    for name in ("helper.py", "found.json", "x.npy", "ckpt/_METADATA", "ckpt/d/0", "more/a.txt"):
        write(name, "")
    write("db.yaml", CREDENTIALS["db.yaml"])
    write("net.py", "import helper\nopen('found.json'), open('db.yaml')")
    model = ModelSpec("net.py:net", input_texts=["x.npy"], weights="ckpt")
    expected = {"net.py", "helper.py", "x.npy", "ckpt/_METADATA", "ckpt/d/0", "more/a.txt"}
    assert names(model, "more") == {*expected, "found.json"}
    assert held_back(model) == {"db.yaml": Reason.CREDENTIAL}


def test_a_checkpoint_of_links_goes_whole_but_no_other_link_in_it_is_followed():
    for name in ("../.cache/blobs/1", "../.cache/blobs/2", "../outside.txt"):
        write(name, "")
    Path("ckpt/attention.key").mkdir(parents=True)
    links = {"_METADATA": ".cache/blobs/1", "attention.key/0": ".cache/blobs/2", "a": "outside.txt"}
    for name, target in links.items():
        Path("ckpt", name).symlink_to(Path.cwd().parent / target)
    model = ModelSpec("squeezenet", weights="ckpt")
    assert names(model) == {"ckpt/_METADATA", "ckpt/attention.key/0"}
    assert held_back(model) == {"ckpt/a": Reason.LINK_OUT}


def test_a_checkout_of_a_library_goes_along_unless_it_must_suit_the_hosts_jax(monkeypatch):
    for name in ("einops", "optax"):
        write(f"../{name}-fork/{name}/__init__.py", "")
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(Path(f"../{name}-fork").resolve())
    write("net.py", "import einops, optax")
    assert names(ModelSpec("net.py:net")) == {"net.py", "../einops-fork/einops/__init__.py"}
