"""A board's power sensors, and the mean of their readings while something runs."""

import os
import re
import threading
import time
from glob import glob
from typing import Callable, Iterator, List, NamedTuple, Optional

from . import sensors

Reading = Callable[[], Optional[float]]  # in watts

_CHIPS = "/sys/bus/i2c/drivers/ina3221*/[0-9]*-*"
_IIO = "/sys/bus/i2c/drivers/ina3221x/*/iio:device*"  # JetPack 4
_HWMON = "/sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*"  # JetPack 5 and later
# Each of these feeds the board's other rails, so adding the others would count them twice.
_INPUT_RAILS = ("POM_5V_IN", "VDD_IN")
# On an AGX Orin the first is a part of VIN_SYS_5V0. The second is not connected.
_NOT_ADDED = ("VDDQ_VDD2_1V8AO", "NC")
# Currents are signed, so a rail that is switched off can read a step or two below zero.
_OFFSET_W = 1.0
_MOST_W = 10_000
_LEAST_LAG_S, _MOST_LAG_S = 0.3, 30.0
# After a wait of this many time constants, and readings for as long again, the readings' mean is
# within 2% of a step in the draw.
_TIME_CONSTANTS = 3
# JetPack 4's driver states no time constant. This is its default, which is what
# 512 of the shortest passes take.
_USUAL_TIME_CONSTANT_S = 0.43
_SHORTEST_PASS_MS = 0.28  # One channel's two conversions.
_SAMPLES = 8


class Meter(NamedTuple):
    source: str
    read: Reading
    lag_s: float

    def watts_during(self, step: Callable[[], object]) -> Optional[float]:
        """Repeats `step` until the sensor has caught up, and then while it is read."""
        readings: List[Optional[float]] = []

        def sample() -> None:
            time.sleep(self.lag_s)
            for _ in range(_SAMPLES):
                time.sleep(self.lag_s / _SAMPLES)
                readings.append(self.read())

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        while sampler.is_alive():
            step()
        known = [watts for watts in readings if watts]
        return sum(known) / len(known) if 2 * len(known) > _SAMPLES else None


def find_meter() -> Optional[Meter]:
    rails = [*_iio_rails(), *_hwmon_rails()]
    chosen = [rail for rail in rails if rail.name in _INPUT_RAILS][:1] or _to_add_up(rails)
    if chosen:

        def total() -> Optional[float]:
            readings = [rail.read() for rail in chosen]
            return None if None in readings else sum(watts or 0.0 for watts in readings)

        source = " + ".join(sorted(rail.name or "" for rail in chosen))
        slowest_s = max(_time_constant_s(rail.folder) for rail in chosen)
        lag_s = min(max(_LEAST_LAG_S, _TIME_CONSTANTS * slowest_s), _MOST_LAG_S)
        return Meter(source, total, lag_s) if total() else None
    return Meter("the PMIC's rails", _pmic_watts, _LEAST_LAG_S) if _pmic_watts() else None


def has_unreadable_sensors() -> bool:
    """Whether there are power chips at all. NVIDIA's kernels may let only root read them."""
    return bool(glob(_CHIPS))


class _Rail(NamedTuple):
    name: Optional[str]
    folder: str
    read: Reading


def _to_add_up(rails: List[_Rail]) -> List[_Rail]:
    """The rails to add up. None at all if a chip or a name is hidden: it may feed the others."""
    if len({rail.folder for rail in rails}) < len(glob(_CHIPS)) or not all(r.name for r in rails):
        return []
    return [rail for rail in rails if rail.name not in _NOT_ADDED]


def _iio_rails() -> Iterator[_Rail]:
    for label in sorted(glob(_IIO + "/rail_name_[0-2]")):
        folder = os.path.dirname(label)
        yield _Rail(sensors.text(label), folder, _product([f"{folder}/in_power{label[-1]}_input"]))


def _hwmon_rails() -> Iterator[_Rail]:
    for label in sorted(glob(_HWMON + "/in[1-3]_label")):  # Channels past 3 are shunt voltages.
        folder, channel = os.path.dirname(label), os.path.basename(label)[2]
        files = [f"{folder}/in{channel}_input", f"{folder}/curr{channel}_input"]
        yield _Rail(sensors.text(label), folder, _product(files))


def _time_constant_s(folder: str) -> float:
    """Each pass over its channels moves an INA3221's reading by 1/samples of the way."""
    samples, ms = (sensors.number(f"{folder}/{name}") for name in ("samples", "update_interval"))
    if samples is None or ms is None:
        return _USUAL_TIME_CONSTANT_S
    # Older kernels give the time of all the passes, and newer ones that of one, to the nearest ms.
    is_of_all = ms + 0.5 >= samples * _SHORTEST_PASS_MS
    return (ms if is_of_all else max(ms, 0.5) * samples) / 1000


def _product(files_in_thousandths: List[str]) -> Reading:
    def read() -> Optional[float]:
        watts = 1.0
        for value in map(sensors.number, files_in_thousandths):
            if value is None:
                return None
            watts *= value / 1000
        return max(watts, 0.0) if -_OFFSET_W < watts < _MOST_W else None

    return read


def _pmic_watts() -> Optional[float]:
    """A Raspberry Pi 5's power, without what draws on 5 V directly, such as USB."""
    said = sensors.output_of("vcgencmd", "pmic_read_adc") or ""
    amperes = re.findall(r"(\w+)_A current\(\d+\)=(\d{1,3}\.\d+)A", said)
    volts = dict(re.findall(r"(\w+)_V volt\(\d+\)=(\d{1,3}\.\d+)V", said))
    return sum(float(a) * float(volts[rail]) for rail, a in amperes if rail in volts) or None
