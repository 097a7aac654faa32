"""No secret and no home folder is in a saved run, or in anything that is made from one."""

import gzip
import json
import shlex
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.jobs import TINY, run
from support.runs import run_of, small_run
from support.samples import ROOT

import jaxprof
from jaxprof.results.file_format.json_file import to_json
from jaxprof.results.masking import mask_source_line
from jaxprof.results.quality import Quality, WorstExample
from jaxprof.results.secrets import mask_command


@pytest.mark.parametrize(
    ("typed", "saved"),
    [
        ("--hf-token abc --lr 3e-4", "--hf-token *** --lr 3e-4"),
        ("--apiKey=abc db.password=12 -p hunter2", "--apiKey=*** db.password=*** -p ***"),
        ("--opts db.api_key abc -u me:abc -pTiger2024", "--opts db.api_key *** -u me:*** -p***"),
        ("--token-for-hub abc Tiger2024 data", "--token-for-hub *** *** data"),
        ("-H 'Cookie: a=1; b=abc' 'Uid=me;Pwd={abc};'", "-H Cookie: *** Uid=me;Pwd=***;"),
        ("--arg token=abc --arg=secret=abc", "--arg token=*** --arg=secret=***"),
        ("--db postgres://me:p@ss/1@db/x", "--db postgres://me:***@db/x"),
        ("https://abc@host/x s3://b/k?sig=abc&v=2", "https://***@host/x s3://b/k?sig=***&v=2"),
        ("""--config '{"a":1,"secret":"abc"}'""", '--config {"a":1,"secret":"***"}'),
        ("--token hunter22 --tag run-hunter22", "--token *** --tag run-***"),
        (f"--wandb {'0a1b' * 10} hf_{'aB' * 17}", "--wandb *** ***"),
        ("x9Kq2mZv7TbW4pLr8YcN3d S3cr3t!word", "*** ***"),
    ],
)
def test_a_secret_in_a_command_is_masked(typed, saved):
    masked = mask_command(shlex.split(typed))
    assert " ".join(masked) == saved and mask_command(masked) == masked


def test_what_tells_runs_apart_is_kept():
    words = """
        --max-tokens 512 --tokenizer gpt2 --key 42 --pad-token <pad> --use-auth-token -p 5
        --name resnet50_lr3e4_bs256_ViTB16 --model HuggingFaceTB/SmolLM2-135M-Instruct
        --on ssh://me@host:22 models/password.py:Net --input 1x224x224x3x224x224x3:int32
        -t cifar10 -p bf16 --monitor-key val_loss --n_token 267735 --filter .*bias$ --token-id 70000
        --revision 0a1b2c3d4e5f6a7b8c9d0a1b hf://datasets/x?split=train
        /data/ImageNet2012/checkpoints_000100 ResNet50ImageNetPretrainedV2 https://h:80/a@b
    """.split()  # noqa: SIM905
    assert mask_command(words) == words


@pytest.mark.parametrize(
    ("line", "saved"),
    [
        ('connect("db", "abc")  # old password: abc', 'connect("***", "***")  # ***'),
        ('os.environ["HF_TOKEN"] = "cut off ab', 'os.environ["HF_TOKEN"] = "***'),
        ('print(f"abc {float(loss):.2f}", pin=1234)', 'print(f"***{float(loss):.2f}", pin=***)'),
        ('password=abc""", timeout=3)', "***"),
        ('x = batch["image"].astype("float32")  # slow', None),
    ],
)
def test_the_strings_of_a_source_line_are_masked(line, saved):
    assert mask_source_line(line) == (saved or line) == mask_source_line(saved or line)


def all_outputs(*runs):
    formats = ("table", "csv", "json", "md", "chrome")
    shown = [command("show", runs[0], "--format", each) for each in formats]
    shown += [command("compare", *runs, "--format=json"), command("runs", "--format=json")]
    assert command("report", *runs, "-o", "page.html").code == 0
    assert all(each.code == 0 for each in shown)
    return "".join(each.out + each.err for each in shown) + Path("page.html").read_text()


LEAKING = """
import functools, os
def login(key): time.sleep(0.2)
login("SECRET_1")
scaled = jax.jit(lambda x, place: x * 2, static_argnames="place")
for number in range(2):
    scaled(x, place=f"s3://{'bucket/' * 20}?sig=SECRET_2{number}{'0' * 10}")
    scaled(x, place=os.environ["MY_KEY"] + str(number))
    scaled(x, place=sys.argv[2] + str(number))
"""


def test_a_job_saves_no_secret():
    arguments = ["--token", "SECRET_3", "--db=mysql://me:SECRET_4@db", "--lr", "3e-4"]
    _, job = run(TINY + LEAKING, arguments=arguments, MY_KEY="SECRET_5", HOME=str(Path.cwd()))
    saved = b"".join(file.read_bytes() for file in Path("traces").rglob("*") if file.is_file())
    assert b"SECRET" not in saved and str(Path.cwd()).encode() not in saved
    assert job.command[-2:] == ["--lr", "3e-4"] and b"login(" in saved and b"s3://bucket" in saved


def test_a_run_that_an_earlier_release_saved_is_masked_when_it_is_shown():
    old = json.loads(gzip.decompress((ROOT / "tests/data/runs/job.json.gz").read_bytes()))
    old["command"] += ["--password", "SECRET_1", "--data", "/home/someone/data"]
    old["cases"][0]["rows"][0]["source"] = "/Users/someone/net.py:3"
    (part,) = old["job"]
    part["lines"][0]["place"] |= {"file": "/home/someone/train.py", "text": "login('SECRET_2')"}
    cut = {"argument": "place", "what": "static value", "old": "'s3://b...SECRET_3'", "new": "'a'"}
    part["compiles"][-1] |= {"function": "step", "changes": [cut, cut | {"old": "'SECRET_1'"}]}
    write("old.json", json.dumps(old))
    text = all_outputs("old.json", "old.json")
    assert "SECRET" not in text and "someone" not in text and "~/data" in text


def test_the_data_that_a_case_was_evaluated_on_has_no_home_folder():
    path = "/home/someone/pictures"
    quality = Quality(
        path, 9, labels=path, no_accuracy=path, worst=WorstExample(path, 0.1), changed=[path]
    )
    old = run_of(small_run().rows, quality=quality, preprocessing=f"by {path}.py:crop")
    write("old.json", to_json(old))
    text = all_outputs("old.json", "old.json")
    assert "someone" not in text and "9 examples of ~/pictures" in text


def test_a_models_arguments_are_masked(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write("net.py", NET.replace("    width: int = 4", "    width: int = 4\n    token: str = ''"))
    quick = ["--runs=1", "--warmup=0", "--no-alone"]
    model = [str(Path(NET_ARGS[0]).absolute()), *NET_ARGS[1:], "--arg", "token=SECRET_1"]
    done = command("layers", *model, *quick, "--format=json")
    assert "SECRET" not in next(Path("traces").rglob("profile.json")).read_text()
    text = done.out + all_outputs("latest", "latest")
    assert "SECRET" not in text and str(Path.cwd()) not in text


def test_a_static_value_that_is_named_like_a_secret_is_masked():
    step = partial(jax.jit(lambda x, **settings: x, static_argnames=["mode", "token"]), np.ones(2))
    with jaxprof.record(skip=100, save=False) as job:
        step(mode="train", token="abc"), step(mode="eval", token="xyz")
    changes = job.job[0].compiles[-1].changes
    assert [(each.old, each.new) for each in changes] == [("'train'", "'eval'"), ("***", "***")]
