"""Fetches the real parts of a test board: an sshd, qemu, Pythons, runtimes and a software GPU.

`make board` runs this as a script, on Debian 12 for x86-64. It writes only to its own folder.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".board"

_ARM_PYTHON = """
    python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 libgcc-s1 libstdc++6 zlib1g
    libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1
"""
_HOST_PROGRAMS = "openssh-server libwrap0 libnss-wrapper qemu-user-static"
# Those that the tests run on. This machine's own agent needs the GPU's runtime for each.
HOST_PYTHONS = ("3.11", "3.12", "3.13")
# A Python, a machine, and what it needs. Each goes in `wheels`, and unpacked under its own name.
_RUNTIMES = {
    "arm-2.14": ("3.11", "aarch64", "tflite-runtime==2.14.0", "numpy<2"),
    "arm-litert": ("3.11", "aarch64", "ai-edge-litert==2.3.0", "numpy"),
    **{f"gpu-{each}": (each, "x86_64", "ai-edge-litert==2.4.1", "numpy") for each in HOST_PYTHONS},
    "2.13": ("3.8", "x86_64", "tflite-runtime==2.13.0", "numpy<2"),
    "2.11": ("3.7", "x86_64", "tflite-runtime==2.11.0", "numpy<2"),
    "numpy-3.6": ("3.6", "x86_64", "numpy"),
    # A server's JAX that is too new for the only Flax that Python 3.11 can have.
    "jax-0.12.1": (
        *("3.12", "x86_64", "jax==0.12.1", "jaxlib==0.12.1"),
        *("ml_dtypes", "numpy", "opt_einsum", "scipy", "msgpack", "protobuf", "pyyaml"),
    ),
    "flax-0.12.12": ("3.12", "x86_64", "flax==0.12.12"),
}
_TAGS = ("manylinux2010", "manylinux2014", *(f"manylinux_2_{n}" for n in (17, 27, 28, 34)))


def _run(*command, **options):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)


def _debian_packages(architecture, names, target):
    with tempfile.TemporaryDirectory() as state:
        for folder in ("lists/partial", "cache/archives/partial", "debs"):
            Path(state, folder).mkdir(parents=True)
        hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")  # They touch the system's.
        Path(state, "conf").write_text("".join(f"#clear APT::Update::{h};\n" for h in hooks))
        settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
            "Dir::State::Lists": f"{state}/lists",
            "Dir::State::Status": os.devnull,
            "Dir::Cache": f"{state}/cache",
        }
        apt = [
            "apt-get",
            "-qq",
            "-c",
            f"{state}/conf",
            *(f"-o{k}={v}" for k, v in settings.items()),
        ]
        subprocess.run([*apt, "update"], check=False)  # A source that is not needed may fail.
        _run(*apt, "download", *names.split(), cwd=f"{state}/debs")
        for package in Path(state, "debs").iterdir():
            _run("dpkg", "-x", package, target)


def _runtime(name, python, machine, *requirements):
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        platforms = [f"--platform={tag}_{machine}" for tag in _TAGS]
        _run(*pip, *platforms, f"--python-version={python}", "-d", folder, *requirements)
        for wheel in Path(folder).iterdir():
            shutil.unpack_archive(wheel, FOLDER / name, "zip")
            shutil.copy(wheel, FOLDER / "wheels")


def _python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for path in filter(None, found):
        if not subprocess.run([path, "-c", "import zlib"], capture_output=True).returncode:
            return (FOLDER / f"python{version}").symlink_to(path)
    prefix = FOLDER / f"conda-{version}"
    _run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}")
    (FOLDER / f"python{version}").symlink_to(prefix / "bin" / "python")


def _software_gpu():
    """Debian 12's Mesa is too old. Only the loader goes on the library path, not conda's others."""
    prefix, packages = FOLDER / "conda-vulkan", ("mesa-lavapipe>=26.2", "libvulkan-loader")
    _run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)
    (FOLDER / "vulkan").mkdir()
    (FOLDER / "vulkan" / "libvulkan.so.1").symlink_to(prefix / "lib" / "libvulkan.so.1")


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "wheels").mkdir(parents=True)
    with ThreadPoolExecutor(4) as pool:
        work = [
            pool.submit(_debian_packages, "arm64", _ARM_PYTHON, FOLDER / "arm"),
            pool.submit(_debian_packages, "amd64", _HOST_PROGRAMS, FOLDER / "host"),
            *(pool.submit(_runtime, name, *what) for name, what in _RUNTIMES.items()),
        ]
        for version in ("3.6", "3.7", "3.8", "3.11", "3.12"):
            _python(version)
        _software_gpu()
        for each in work:
            each.result()
    for emulator in (FOLDER / "host/usr/bin").glob("qemu-*"):
        if emulator.name != "qemu-aarch64-static":
            emulator.unlink()
    # Compiling at each start would take the emulated Python many seconds.
    libraries = [FOLDER / name for name in ("arm/usr/lib/python3.11", "arm-2.14")]
    _run(FOLDER / "python3.11", "-m", "compileall", "-qq", "-j2", "-x", "/tests?/", *libraries)
    (FOLDER / "ready").touch()


if __name__ == "__main__":
    main()
