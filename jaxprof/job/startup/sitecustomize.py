"""Python imports this before the script, since `jaxprof run` has put its folder first on the path.

It leaves the path and the environment as the user had them, so no child process is profiled.
"""

import importlib.util
import os
import sys


def _start() -> None:
    channel = os.environ.pop("JAXPROF_JOB")
    startup, *users_path = os.environ.pop("PYTHONPATH").split(os.pathsep, 1)
    if users_path:
        os.environ["PYTHONPATH"] = users_path[0]
    sys.path.remove(startup)

    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # The user's, or the system's.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)

    # The same jaxprof, even if it was found through the current folder.
    package = os.path.dirname(os.path.dirname(startup))
    spec = importlib.util.spec_from_file_location("jaxprof", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["jaxprof"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["jaxprof"])
    from jaxprof.own_imports import OwnImports

    script = os.path.realpath(sys.argv[0])
    if not os.path.exists(script):  # The script is a module, or comes from standard input.
        script = os.curdir
    with OwnImports(script if os.path.isdir(script) else os.path.dirname(script)):
        from jaxprof.job.script_recorder import ScriptRecorder

    ScriptRecorder(channel)


_start()
