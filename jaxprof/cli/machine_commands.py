"""The commands about this machine or a board."""

from typing import Annotated

import typer

from jaxprof.cli import options
from jaxprof.cli.option_groups import Taking
from jaxprof.cli.output import Output
from jaxprof.options.groups import EdgeOptions
from jaxprof.results.store import RunStore


def doctor(
    *,
    device: Annotated[
        str | None, typer.Argument(metavar="DEVICE", help="Fail unless this device works.")
    ] = None,
    edge: Annotated[EdgeOptions, Taking(only=["ssh_config"])],
    board_python: options.HostPython = None,
    format: options.OutputFormat = None,
    file: options.OutputFile = None,
    logdir: options.Logdir = options.LOGDIR,
) -> None:
    """Check what works here or on another machine, and say how to fix what does not."""
    from jaxprof.cli.doctor import examine
    from jaxprof.hosts.ssh import Ssh

    examine(device, Ssh.of(edge.ssh_config, board_python), RunStore(logdir), Output(format, file))


def clean(
    *,
    device: Annotated[
        str | None, typer.Argument(metavar="BOARD", help="ssh://host; this machine by default.")
    ] = None,
    edge: Annotated[EdgeOptions, Taking(only=["ssh_config"])],
    board_python: options.HostPython = None,
) -> None:
    """Remove what jaxprof put on a board or a server, or its caches here. Saved runs stay."""
    from jaxprof.cli.clean import remove_kept_files
    from jaxprof.hosts.ssh import Ssh

    remove_kept_files(device, Ssh.of(edge.ssh_config, board_python))
