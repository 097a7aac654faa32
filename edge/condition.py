"""How a board is doing now: clocks, temperature, and signs that it is being slowed."""

import os
import re
from glob import glob
from typing import Dict, List, Optional

from . import sensors
from .wire import Message

# Fans and voltage floors are cooling devices too, and slow nothing.
_SLOWS_THE_CPU = re.compile(r"cpufreq|cpu-balanced|^Processor$")
_PI_FLAGS = ("under-voltage", "a capped clock", "throttling", "the soft temperature limit")
_PI_SINCE_BOOT = 16  # From this bit on, the same flags say what has happened since boot.
# A sensor that is switched off reads -256 °C.
_POSSIBLE_MILLIDEGREES = range(-100_000, 200_000)


def snapshot() -> Message:
    cooling, flags = _cooling(), _pi_flags()
    events = _overcurrent_events()
    active = [f"thermal throttling ({name})" for name, state in cooling.items() if state]
    if flags is not None:
        for bit, name in enumerate(_PI_FLAGS):
            events[name] = (flags >> (_PI_SINCE_BOOT + bit)) & 1
            if (flags >> bit) & 1:
                active.append(name)
    return {
        "clocks": [
            {
                "governor": sensors.text(f"{policy}/scaling_governor"),
                "khz": sensors.count(f"{policy}/scaling_cur_freq"),
                "most_khz": sensors.count(f"{policy}/scaling_max_freq"),
            }
            for policy in _policies()
        ],
        "temperature_c": _temperature(),
        "slowed_by": active if cooling or flags is not None else None,
        "events": events,  # Counts that only rise, so that a brief event is not missed.
    }


def _policies() -> List[str]:
    """The cpufreq folders of the clusters that are on, in the cores' order.

    A cluster that is switched off keeps its folder, and its last clock.
    """
    found = glob("/sys/devices/system/cpu/cpufreq/policy*")
    return [
        policy
        for policy in sorted(found, key=lambda path: (len(path), path))
        if sensors.text(f"{policy}/affected_cpus") or not os.path.exists(f"{policy}/affected_cpus")
    ]


def _temperature() -> Optional[float]:
    """The hottest of the CPU's zones, or of all where none is named for the CPU."""
    zones = []
    for zone in glob("/sys/class/thermal/thermal_zone*"):
        name = (sensors.text(f"{zone}/type") or "").lower()
        # A Jetson's PMIC zone always reads 100 °C or 50 °C.
        reading = None if "pmic" in name else sensors.number(f"{zone}/temp")
        if reading is not None and reading in _POSSIBLE_MILLIDEGREES:
            zones.append(("cpu" in name, reading / 1000))
    return max(zones)[1] if zones else None


def _cooling() -> Dict[str, int]:
    states: Dict[str, int] = {}
    for device in glob("/sys/class/thermal/cooling_device*"):
        name = sensors.text(f"{device}/type") or ""
        state = sensors.count(f"{device}/cur_state") if _SLOWS_THE_CPU.search(name) else None
        if state is not None:
            states[name] = max(state, states.get(name, 0))
    return states


def _pi_flags() -> Optional[int]:
    said = sensors.output_of("vcgencmd", "get_throttled")
    flags = sensors.first_match(r"throttled=(0x[0-9a-fA-F]+)", said)
    return None if flags is None else int(flags, 16)


def _overcurrent_events() -> Dict[str, int]:
    readings = map(sensors.count, glob("/sys/class/hwmon/hwmon*/oc*_event_cnt"))
    counts: List[int] = [count for count in readings if count is not None]
    return {"over-current": sum(counts)} if counts else {}
