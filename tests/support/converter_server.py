"""Forks the converter's real process from a server that has imported its libraries already.

For the tests' small models, those imports take many times as long as the conversion.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def converter_server():
    """Yields a function to use in the place of `run_converter`."""
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=folder) as server,
    ):
        log = Path(folder, "stderr")

        def run_converter(*arguments):
            request = {
                "arguments": list(map(str, arguments)),
                "cwd": str(Path.cwd()),
                "log": str(log),
            }
            print(json.dumps(request), file=server.stdin, flush=True)
            code = int(server.stdout.readline())
            return subprocess.CompletedProcess(arguments, code, "", log.read_text(errors="replace"))

        yield run_converter


def _serve():
    import ai_edge_litert.interpreter  # noqa: F401
    import ai_edge_quantizer  # noqa: F401
    import litert_converter.converter_api_ext
    import litert_converter.mlir.dialects.stablehlo  # noqa: F401

    from jaxprof.backends.tflite.converter import process

    for line in sys.stdin:
        if (child := os.fork()) == 0:
            _convert(process.__file__, **json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _convert(script, arguments, cwd, log):
    """Ends as Python would, but without the time that its shutdown takes."""
    code = 1
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        os.chdir(cwd)
        sys.argv[1:] = arguments
        runpy.run_path(script, run_name="__main__")
        code = 0
    except SystemExit as end:
        print(end.code, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    _serve()
