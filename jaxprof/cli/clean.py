"""`jaxprof clean`: removes what jaxprof keeps on a board, or on this machine."""

import shutil

from jaxprof.cache_folder import cache_folder
from jaxprof.cli.board_checks import remove_from
from jaxprof.errors import RequestError
from jaxprof.remote.ssh import Ssh
from jaxprof.remote.target import Target
from jaxprof.reports import units
from jaxprof.reports.sheet import printable

# The cache's own folder may be the user's, so only what is in it under these names is removed.
_CACHES = ("xla", "tflite", "wheels", "peaks")


def clean(device: str | None, ssh: Ssh) -> None:
    if device is None:
        folders = list(filter(None, map(cache_folder, _CACHES)))
        size = sum(f.stat().st_size for folder in folders for f in folder.rglob("*") if f.is_file())
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        where = str(folders[0].parent) if folders else "this machine"
    elif (target := Target.named_by(device)) and target.host:
        folder_there, size = remove_from(target, ssh)
        where = f"{folder_there} on {target.label}"
    else:
        fix = "Give ssh://host, or nothing for this machine's caches."
        raise RequestError(f"'{device}' is not a board.", fix)
    print(printable(f"Removed {units.byte_count(size)} from {where}."))
