import pytest
from support.boards import Board, needs_program
from support.tflite_models import dense_chain

from jaxprof.backends.tflite.timing import peak_kernels


@pytest.fixture(autouse=True)
def quick_peaks(monkeypatch):
    """No test here reads a board's peak rates, so each kernel gets only its least two calls."""
    monkeypatch.setattr(peak_kernels, "_COMPUTE_S", 0.0)
    monkeypatch.setattr(peak_kernels, "_MEMORY_S", 0.0)


@pytest.fixture
def new_board(tmp_path):
    """Makes boards that share one SSH config."""
    needs_program("ssh")
    boards = []

    def make(name="board"):
        boards.append(Board(tmp_path / name, name, tmp_path / "ssh_config"))
        return boards[-1]

    yield make
    for each in boards:
        each.stop()
        each.assert_left_nothing_running()


@pytest.fixture
def board(new_board):
    return new_board()


@pytest.fixture
def jetson(new_board):
    made = new_board("jetson")
    made.become_jetson()
    return made


@pytest.fixture
def model(tmp_path):
    return dense_chain(tmp_path / "chain.tflite")
