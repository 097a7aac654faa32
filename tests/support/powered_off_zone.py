"""Stands before `python -c`, and makes one thermal zone answer as an Orin's powered-off ones do.

No ordinary file can, so it is given an empty pipe, for which the kernel too says EAGAIN.
"""

import builtins
import os
import sys
import time

ZONE = "/sys/class/thermal/thermal_zone2/temp"
real_open = open


def open_with_zone(file, *arguments, **options):
    if file == ZONE:
        os.close(os.open(os.path.expanduser("~/../zone-was-read"), os.O_CREAT))  # noqa: PTH111
        file = os.pipe2(os.O_NONBLOCK)[0]
    return real_open(file, *arguments, **options)


builtins.open = open_with_zone
# These sensors are files with no lag to wait for. A paced run sleeps again until its call is due.
time.sleep = lambda seconds, sleep=time.sleep: sleep(seconds / 10)
del sys.path[0]
exec(sys.argv[2], {"__name__": "__main__"})
