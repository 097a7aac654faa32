import pytest
from support.h100 import compiled_for_h100


@pytest.fixture(scope="session")
def h100(tmp_path_factory):
    """The folder of all programs that are compiled for an H100, and each graph and program."""
    folder = tmp_path_factory.mktemp("h100")
    names = ["squeezenet", "resnet50", "gpt", "scanned", "fenced", "sampler", "fsdp"]
    return folder, compiled_for_h100(names, folder)
