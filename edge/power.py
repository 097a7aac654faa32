"""A board's power sensors, and the mean of their readings while something runs."""

import os
import re
import threading
import time
from glob import glob
from typing import Callable, Dict, List, NamedTuple, Optional

from . import sensors

Reading = Callable[[], Optional[float]]  # in watts

# Each of these feeds the board's other rails, so adding those to it would count them twice.
_INPUT_RAILS = ("POM_5V_IN", "VDD_IN")
# On an AGX Orin this one is a part of VIN_SYS_5V0.
_INNER_RAILS = ("VDDQ_VDD2_1V8AO",)
# An INA3221 reports an average, which lags. This is the wait where its driver states none.
_USUAL_LAG_S = 0.3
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
    rails = {**_iio_rails(), **_hwmon_rails()}
    names = [name for name in _INPUT_RAILS if name in rails][:1]
    names = names or sorted(name for name in rails if name not in _INNER_RAILS)
    if names:

        def total() -> Optional[float]:
            readings = [rails[name]() for name in names]
            return None if None in readings else sum(watts or 0.0 for watts in readings)

        intervals = map(sensors.number, glob(_HWMON + "/update_interval"))
        lag_s = max([_USUAL_LAG_S] + [ms / 1000 for ms in intervals if ms])
        return Meter(" + ".join(names), total, lag_s) if total() else None
    return Meter("the PMIC's rails", _pmic_watts, _USUAL_LAG_S) if _pmic_watts() else None


def has_unreadable_sensors() -> bool:
    """JetPack 4 lets only root into their folder."""
    return bool(glob("/sys/bus/i2c/drivers/ina3221*/[0-9]*-*"))


_IIO = "/sys/bus/i2c/drivers/ina3221x/*/iio:device*"  # JetPack 4
_HWMON = "/sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*"  # JetPack 5 and 6


def _iio_rails() -> Dict[str, Reading]:
    rails = {}
    for label in glob(_IIO + "/rail_name_[0-2]"):
        milliwatts = f"{os.path.dirname(label)}/in_power{label[-1]}_input"
        rails[sensors.text(label) or label] = _product([milliwatts])
    return rails


def _hwmon_rails() -> Dict[str, Reading]:
    rails = {}
    for label in glob(_HWMON + "/in[1-3]_label"):  # Channels past 3 are shunt voltages.
        folder, channel = os.path.dirname(label), os.path.basename(label)[2]
        name = sensors.text(label) or label
        if name != "NC":  # Not connected.
            rails[name] = _product([f"{folder}/in{channel}_input", f"{folder}/curr{channel}_input"])
    return rails


def _product(files_in_thousandths: List[str]) -> Reading:
    def read() -> Optional[float]:
        watts = 1.0
        for value in map(sensors.number, files_in_thousandths):
            if value is None or value < 0:
                return None
            watts *= value / 1000
        return watts

    return read


def _pmic_watts() -> Optional[float]:
    """A Raspberry Pi 5's. It leaves out what draws on 5 V directly, such as USB."""
    said = sensors.output_of("vcgencmd", "pmic_read_adc") or ""
    amperes = re.findall(r"(\w+)_A current\(\d+\)=(\d+\.\d+)A", said)
    volts = dict(re.findall(r"(\w+)_V volt\(\d+\)=(\d+\.\d+)V", said))
    return sum(float(a) * float(volts[rail]) for rail, a in amperes if rail in volts) or None
