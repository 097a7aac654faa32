"""Boards for tests: a real sshd on loopback, with its own keys, in front of a real Python."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest

from support.board_parts import FOLDER

_OF_JAX = ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "scipy")
QUICK_COMPILES = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
INA = "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1"
POLICY = "sys/devices/system/cpu/cpufreq/policy0"
# A Jetson Nano's cores, with the power monitor of JetPack 5. The figures are made up.
JETSON = {
    "proc/device-tree/model": "NVIDIA Jetson Nano Developer Kit\0",
    "etc/nv_tegra_release": "# R35 (release), REVISION: 4.1, GCID: 1, BOARD: t210ref",
    "etc/os-release": 'PRETTY_NAME="Ubuntu 20.04.6 LTS"',
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=1 NAME=5W >",
    "var/lib/nvpmodel/status": "pmode:0001 fmode:quiet",
    f"{POLICY}/scaling_governor": "schedutil",
    f"{POLICY}/scaling_cur_freq": "921600",
    f"{POLICY}/scaling_max_freq": "1479000",
    "sys/class/thermal/thermal_zone0/type": "CPU-therm",
    "sys/class/thermal/thermal_zone0/temp": "41500",
    "sys/class/thermal/thermal_zone1/type": "PMIC-Die",
    "sys/class/thermal/thermal_zone1/temp": "100000",
    "sys/class/thermal/thermal_zone2/type": "cv0-thermal",
    "sys/class/thermal/thermal_zone2/temp": "see powered_off_zone.py",
    "sys/class/thermal/cooling_device0/type": "cpu-balanced",
    "sys/class/thermal/cooling_device0/cur_state": "0",
    f"{INA}/samples": "1",
    f"{INA}/update_interval": "7",
    f"{INA}/in1_label": "VDD_IN",
    f"{INA}/in1_input": "5000",
    f"{INA}/curr1_input": "800",
    f"{INA}/in2_label": "VDD_CPU_GPU_CV",
    f"{INA}/in2_input": "5000",
    f"{INA}/curr2_input": "300",
    # XNNPACK reads these, and can crash on an x86 host's.
    "proc/cpuinfo": "".join(
        f"processor\t: {n}\nFeatures\t: fp asimd evtstrm aes pmull sha1 sha2 crc32\n"
        "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: 0xd07\n"
        "CPU revision\t: 1\n\n"
        for n in range(4)
    ),
    "sys/devices/system/cpu/kernel_max": "3",
    **{f"sys/devices/system/cpu/{name}": "0-3" for name in ("possible", "present", "online")},
    **{
        f"sys/devices/system/cpu/cpu{n}/topology/{name}": value
        for n in range(4)
        for name, value in {
            "core_id": str(n),
            "thread_siblings_list": str(n),
            "physical_package_id": "0",
            "core_siblings_list": "0-3",
        }.items()
    },
}


def part(name):
    if not (FOLDER / "ready").exists():
        pytest.skip("needs an sshd, qemu and old Pythons, which `make board` fetches")
    return FOLDER / name


def software_gpu():
    """The environment in which Vulkan finds Mesa's lavapipe, and no other driver."""
    (driver,) = part("conda-vulkan/share/vulkan/icd.d").glob("lvp_icd*.json")
    return {"VK_ICD_FILENAMES": str(driver), "LD_LIBRARY_PATH": str(part("vulkan"))}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


class Board:
    """`ssh://<name>` with `config`. It starts with this interpreter, which has a runtime."""

    def __init__(self, folder, name, config):
        self.name, self.url, self.folder, self.config = name, f"ssh://{name}", folder, config
        self.home, self.root = folder / "home", folder / "root"
        self.store = self.home / ".cache" / "jaxprof-agent"
        self.options = ["--device", self.url, "--ssh-config", str(config)]
        for each in (self.home, folder / "bin"):
            each.mkdir(parents=True)
        (folder / "bin" / "sh").symlink_to("/bin/sh")
        self.use_python(sys.executable)
        self._server = self._serve()

    def use_python(self, *command, name="python3", before="", **environment):
        settings = "".join(
            f"export {key}={shlex.quote(str(v))}\n" for key, v in environment.items()
        )
        script = self.folder / "bin" / name
        script.write_text(
            f'#!/bin/sh\n{settings}{before}\nexec {shlex.join(map(str, command))} "$@"\n'
        )
        script.chmod(0o755)

    def use_bare_python(self, version, libraries=None, name="python3"):
        """One that finds no package but those in `libraries`."""
        path = part(libraries) if libraries else ""
        self.use_python(
            part(f"python{version}"), "-S", name=name, PYTHONPATH=path, **QUICK_COMPILES
        )

    def become_server(self, packages=_OF_JAX):
        """Its Python finds these of this environment's packages, and so no jaxprof and no Flax."""
        site = self.folder / "site"
        shutil.rmtree(site, ignore_errors=True)
        site.mkdir()
        for found in map(metadata.distribution, packages):
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                (site / name).symlink_to(found.locate_file(name))
        self.use_python(Path(sys.executable).resolve(), "-S", PYTHONPATH=site, **QUICK_COMPILES)
        return ["--on", self.url, "--ssh-config", str(self.config)]

    def become_jetson(self, libraries="arm-2.14", cpu="cortex-a57"):
        """qemu looks for each absolute path under `root` first, which is how it gets sensors."""
        write_files(self.root, JETSON)
        for name in ("lib", "usr"):
            (self.root / name).symlink_to(part("arm") / name)
        self.use_python(
            *(part("host/usr/bin/qemu-aarch64-static"), "-cpu", cpu, "-L", self.root),
            *(
                part("arm/usr/bin/python3.11"),
                "-S",
                Path(__file__).with_name("powered_off_zone.py"),
            ),
            PYTHONHOME=part("arm/usr"),
            PYTHONPATH=part(libraries) if libraries else "",
        )

    def agents(self):
        """The IDs of this board's Python processes: the supervisor's, then its worker's."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_here = f"HOME={self.home}\0".encode() in (process / "environ").read_bytes()
                words = (process / "cmdline").read_bytes()
                if is_here and b"readline" in words and not words.startswith((b"sh\0", b"/bin/sh")):
                    found[int(process.name)] = _parent_of(int(process.name))
        return sorted(found, key=lambda pid: found[pid] in found)

    def connection(self):
        """The ID of the sshd process that serves the agent."""
        shell = _parent_of(self.agents()[0])
        return _parent_of(shell)

    def keep_input(self):
        """Returns a file that will hold all that the latest connection sent to Python."""
        inner = (self.folder / "bin" / "python3").rename(self.folder / "python3")
        script = f'{shutil.which("tee")} {self.folder}/heard | {inner} "$@"'
        self.use_python("/bin/sh", "-c", script, "sh")
        return self.folder / "heard"

    def assert_left_nothing_running(self, within_s=10):
        wait_for(lambda: not self.agents(), within_s)

    def stop(self):
        self._server.terminate()
        self._server.wait()

    def _serve(self):
        folder, programs = self.folder, part("host")
        for key in ("host_key", "user_key"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        files = {
            "sshd_config": f"""
                ListenAddress 127.0.0.1:{self.port}
                HostKey {folder}/host_key
                AuthorizedKeysFile {folder}/user_key.pub
                AuthenticationMethods publickey
                AllowUsers board
                PermitOpen 127.0.0.1:*
                PidFile none
                StrictModes no
                SetEnv PATH={folder}/bin JAXPROF_LOCK_FILE={folder}/lock""",
            "known_hosts": f"[127.0.0.1]:{self.port} {(folder / 'host_key.pub').read_text()}",
            # nss_wrapper shows sshd these accounts, so that none is made on the system.
            "passwd": f"board:*:{os.getuid()}:{os.getgid()}::{self.home}:/bin/sh\n"
            "sshd:*:65533:65533::/run/sshd:/bin/false",
            "group": f"board:*:{os.getgid()}:",
            "log": "",
        }
        write_files(folder, files)
        with self.config.open("a") as file:  # The usual key exchange would double a login's time.
            file.write(f"""
                Host {self.name}
                HostName 127.0.0.1
                Port {self.port}
                User board
                IdentityFile {folder}/user_key
                IdentitiesOnly yes
                KexAlgorithms curve25519-sha256
                IdentityAgent none
                UserKnownHostsFile {folder}/known_hosts
                GlobalKnownHostsFile {os.devnull}
            """)
        if os.getuid() == 0:  # As root, sshd needs this empty folder.
            Path("/run/sshd").mkdir(exist_ok=True)
        environment = {
            "LD_LIBRARY_PATH": str(programs / "usr/lib/x86_64-linux-gnu"),
            "LD_PRELOAD": "libnss_wrapper.so",
            "NSS_WRAPPER_PASSWD": str(folder / "passwd"),
            "NSS_WRAPPER_GROUP": str(folder / "group"),
        }
        command = [programs / "usr/sbin/sshd", "-D", "-f", folder / "sshd_config"]
        server = subprocess.Popen([*command, "-E", folder / "log"], env=environment)
        wait_for(lambda: "Server listening" in (folder / "log").read_text())
        return server


def _parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def wait_for(condition, within_s=60):
    deadline = time.monotonic() + within_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


def needs_program(name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
