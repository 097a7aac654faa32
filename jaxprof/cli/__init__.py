"""The command line. Commands parse and delegate; expected errors all end here."""

import atexit
import gc
import sys

from jaxprof.errors import JaxprofError
from jaxprof.interrupts import interruptible
from jaxprof.reports.terminal.messages import say
from jaxprof.streams import check_output, guarded_streams


def main() -> None:
    # Importing JAX and tracing make millions of objects, which the collector would keep walking,
    # and walk again at exit. Arrays are freed by their reference counts, and do not wait for it.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    with guarded_streams(), interruptible():
        try:
            _run_command()
        except JaxprofError as error:
            for each in (*error.others, error):
                say("error", each.cause, each.fix)
            sys.exit(error.exit_code)
        except KeyboardInterrupt:  # One inside a command is Typer's, and also exits with 130.
            sys.exit(130)
        except Exception:
            import traceback

            traceback.print_exc()
            say("error", "This is a bug in jaxprof.", "Please report it with the lines above.")
            sys.exit(JaxprofError.exit_code)


def _run_command() -> None:
    from jaxprof.cli.commands import app

    try:
        app(prog_name="jaxprof")
    except SystemExit as end:
        if not end.code:
            check_output()
        raise
