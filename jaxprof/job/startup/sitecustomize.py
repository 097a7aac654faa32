"""Python imports this before the script, since `jaxprof run` has put its folder first on the path.

It leaves the path and the environment as the user had them, so no child process is profiled.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path


def _start() -> None:
    given = json.loads(os.environ.pop("JAXPROF_JOB"))
    sys.path.remove(__file__.rpartition(os.sep)[0])
    del os.environ["PYTHONPATH"]
    if given["python_path"] is not None:
        os.environ["PYTHONPATH"] = given["python_path"]

    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The user's, or the system's.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)

    loaded = set(sys.modules)
    # The same jaxprof, even if it was found through the current folder.
    spec = importlib.util.spec_from_file_location("jaxprof", f"{given['package']}/__init__.py")
    assert spec and spec.loader
    sys.modules["jaxprof"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["jaxprof"])
    importlib.import_module("jaxprof.cli.job_script").start(given["settings"], given["started"])

    # A module beside the script comes before one of that name which jaxprof has imported.
    beside = Path(sys.argv[0]).resolve().parent if Path(sys.argv[0]).is_file() else Path.cwd()
    for name in set(sys.modules) - loaded - {"jaxprof"}:
        if (beside / f"{name}.py").is_file() or (beside / name / "__init__.py").is_file():
            del sys.modules[name]


_start()
