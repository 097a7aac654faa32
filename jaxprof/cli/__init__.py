"""The command line. Commands parse and delegate; expected errors all end here."""

import sys

from jaxprof.errors import JaxprofError
from jaxprof.reports.messages import say


def main() -> None:
    from jaxprof.cli.commands import app

    try:
        app(prog_name="jaxprof")
    except JaxprofError as error:
        say("error", error.cause, error.fix)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:  # One inside a command is Typer's, and also exits with 130.
        sys.exit(130)
    except Exception:
        import traceback

        traceback.print_exc()
        say("error", "This is a fault in jaxprof.", "Please report it with the lines above.")
        sys.exit(JaxprofError.exit_code)
