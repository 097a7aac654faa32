"""Code that is saved to be pasted loses its secrets, and nothing else."""

import pytest

from jaxprof.results.masking import mask_code

KEPT = """\
+    key = jax.random.key(0)  # the first layer
-    x = nn.Dense(16, name="key")(batch["token"])
     options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
     rngs = {"dropout": key}; secret = None; pad_token = "<pad>"\r
"""


def test_code_without_a_secret_is_unchanged():
    assert mask_code(KEPT) == KEPT


@pytest.mark.parametrize(
    "line",
    [
        'login(token="{}")',
        "password: str = '{}'",
        'headers = {{"api_key": "{}"}}',
        'os.environ["HF_TOKEN"] = "{}"',
        'token = os.environ.get("HF_TOKEN", "{}")',
        'load("https://me:{}@example.com/w.npz")',
        "x = 1  # password={}",
    ],
)
def test_a_secret_is_masked(line):
    masked = mask_code(line.format("hunter2"))
    assert masked == line.format("***") == mask_code(masked)


def test_a_token_and_a_known_secret_are_masked_wherever_they_stand():
    code = ' hf_AbCdEfGh1234567890XyZ\n+f("opensesame")\n'
    assert mask_code(code, {"opensesame"}) == ' ***\n+f("***")\n'
