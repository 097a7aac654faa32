"""`jaxprof clean`: removes what jaxprof keeps on a board, or on this machine."""

import shutil
from contextlib import closing

from jaxprof.cache_folder import cache_folder
from jaxprof.errors import RequestError
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import take_turn
from jaxprof.hosts.faults import AgentFault, explain
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.reports import units
from jaxprof.reports.sheet import printable
from jaxprof.reports.terminal.messages import say

# The cache's own folder may be the user's, so only what is in it under these names is removed.
_CACHES = ("xla", "tflite", "wheels", "peaks")


def remove_kept_files(device: str | None, ssh: Ssh) -> None:
    if device is None:
        folders = list(filter(None, map(cache_folder, _CACHES)))
        size = sum(f.stat().st_size for folder in folders for f in folder.rglob("*") if f.is_file())
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        where = str(folders[0].parent) if folders else "this machine"
    elif target := Target.at(device):
        folder_there, size = _remove_from(target, ssh)
        where = f"{folder_there} on {target.label}"
    else:
        fix = "Give ssh://host, or nothing for this machine's caches."
        raise RequestError(f"'{device}' is not a board.", fix)
    print(printable(f"Removed {units.byte_count(size)} from {where}."))


def _remove_from(target: Target, ssh: Ssh) -> tuple[str, int]:
    """Waits for any run that is using it. Returns the folder, and how much it held."""
    with closing(Agent(target, ssh)) as agent:
        try:
            take_turn(agent, lambda stage: say("note", f"{stage} on {target.label}."))
            found = agent.ask("remove", replies.Resources)
        except AgentFault as fault:
            raise explain(target, fault) from None
    return found.folder, found.bytes
