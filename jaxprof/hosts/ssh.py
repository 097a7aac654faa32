"""The command that starts Python on a board through the system's ssh, and ssh's failures."""

import math
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jaxprof.errors import RequestError
from jaxprof.hosts.target import Target
from jaxprof.results.user_input import expand_user

NO_PYTHON, OLD_PYTHON = "jaxprof-no-python", "jaxprof-old-python"
SSH_FAILED = 255
RUN_FIRST_LINE = 'import sys;exec(getattr(sys.stdin,"buffer",sys.stdin).readline())'
# The only text that the board's shell sees. The choice of Python comes on standard input.
# The shell outlives Python, so that a killed agent does not end as a lost connection does, in 255.
_SCRIPT = (
    'read -r p; case $p in "~/"*) p=$HOME/${p#??};; "") p=python3; '
    'command -v $p >/dev/null || p=python;; esac; command -v "$p" >/dev/null || '
    f'{{ echo {NO_PYTHON} >&2; exit 127; }}; "$p" -c "$0"; exit $?'
)


@dataclass(frozen=True)
class Ssh:
    config: Path | None = None
    python: str | None = None  # on the board
    python_option: str = "--board-python"

    @classmethod
    def of(cls, config: str | os.PathLike[str] | None, python: str | None) -> Self:
        return cls(expand_user(config) if config else None, python)

    def __post_init__(self) -> None:
        if self.config and not (self.config.exists() and os.access(self.config, os.R_OK)):
            raise RequestError(
                f"Cannot read the SSH config {self.config}.",
                "Give --ssh-config a file, or leave it out to use ~/.ssh/config.",
            )
        if self.python and not self.python.isprintable():
            raise RequestError(f"{self.python!r} is no program.", "Give a name such as python3.8.")

    def command(self, target: Target, silence_s: float) -> list[str]:
        if not shutil.which("ssh"):
            raise RequestError("There is no ssh program here.", "Install the OpenSSH client.")
        settings = [f"ConnectTimeout={math.ceil(silence_s)}", "RemoteCommand=none"]
        # A shared connection is used, but not made: the run's end would cut off its other users.
        settings += ["ControlMaster=no", "LogLevel=INFO"]  # A quieter ssh gives no causes.
        settings.append("ClearAllForwardings=yes")
        if not can_ask():
            settings.append("BatchMode=yes")
        remote = f"exec sh -c '{_SCRIPT}' '{RUN_FIRST_LINE}'"
        options = [word for setting in settings for word in ("-o", setting)]
        return ["ssh", "-T", "-a", "-x", *options, *self._destination(target), remote]

    def _destination(self, target: Target) -> list[str]:
        given = {"-F": self.config, "-l": target.user, "-p": target.port}
        options = [word for flag, value in given.items() if value for word in (flag, str(value))]
        return [*options, "--", str(target.host)]

    def failure(self, target: Target, said: str, status: int | None) -> RequestError:
        """Why the agent did not start, from what ssh or the board's shell said."""
        by_hand = shlex.join(["ssh", *(w for w in self._destination(target) if w != "--")])
        name, last = target.label, said.strip().splitlines()[-1] if said.strip() else ""
        if NO_PYTHON in said:
            return RequestError(
                f"{name} has no {self.python or 'Python'}.",
                f"There, run: sudo apt install python3. Or name one with {self.python_option}.",
            )
        if old := re.search(rf"{OLD_PYTHON} ([0-9]\S*)", said):
            return RequestError(
                f"{name} has Python {old[1]}, and the agent needs 3.6 or newer.",
                f"Install a newer one there, and name it with {self.python_option}.",
            )
        # Any other status is that of the board's shell, whose words may be like ssh's.
        causes = _CAUSES if status == SSH_FAILED else ()
        for pattern, cause, fix in causes:
            if found := re.search(rf"^.*({pattern}).*$", said, re.MULTILINE):
                quoted = found[0].strip(" @\r")
                return RequestError(
                    f"{cause.format(name)} ssh said: {quoted:.200}", fix.format(by_hand)
                )
        detail = f"It said: {last:.200}" if last else "It closed the connection."
        return RequestError(
            f"Cannot start Python on {name}. {detail}",
            f"Check that this works: {by_hand} python3 -V",
        )


def can_ask() -> bool:
    """Whether someone is there to give ssh a password, or to accept a new host's key."""
    return os.isatty(0) and os.isatty(2)


# What ssh prints, the cause with a place for the host, and the fix with one for an ssh command.
_CAUSES = (
    (
        "REMOTE HOST IDENTIFICATION HAS CHANGED|Host key for .* has changed",
        "The host key of {} has changed, so this may be another machine.",
        "If the board was set up again, run `{}`, which says how to remove the old key.",
    ),
    (
        "REVOKED HOST KEY|revoked by file",
        "The host key of {} has been revoked, so this may be another machine.",
        "Give the board new host keys, and try `{}`.",
    ),
    (
        "Host key verification failed",
        "The host key of {} is not known.",
        "Run `{}` once, and check the key before you accept it.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "{} refused your key or password.",
        "Check the user's name, add your key with ssh-copy-id, and try `{}`.",
    ),
    (
        "Could not resolve hostname",
        "The host {} is unknown.",
        "Check its name, or give its address. Test it with: {}",
    ),
    (
        "Connection refused",
        "{} refused the connection.",
        "Check the port, and that sshd runs there. Test it with: {}",
    ),
    (
        "timed out|No route to host|Network is unreachable|Host is down",
        "{} does not answer.",
        "Check that it is on, and on this network. Test it with: {}",
    ),
    (
        "Unable to negotiate",
        "{} and your ssh have no algorithm in common.",
        "Update sshd there, or allow one of its algorithms in your SSH config, and try `{}`.",
    ),
    (
        "[Bb]ad configuration option|Bad owner or permissions",
        "The SSH config for {} is wrong.",
        "Fix it, and try `{}`.",
    ),
)
