"""Asks Vulkan for its devices, which shows what the GPU lacks before any runtime is set up."""

import os
from typing import List, Optional

from .wire import Fault, FaultKind, Message

try:
    import ctypes
except ImportError as error:  # A Python that was built without libffi's headers lacks it.
    raise Fault(FaultKind.IMPORT, "it has no ctypes") from error

_INSTANCE_INFO, _CPU_DEVICE = 1, 4
_MOST_DEVICES = 16


class _Properties(ctypes.Structure):
    _fields_ = (
        *(("ids", ctypes.c_uint32 * 4), ("type", ctypes.c_uint32)),
        *(("name", ctypes.c_char * 256), ("limits", ctypes.c_uint64 * 128)),
    )


def devices() -> Optional[List[Message]]:
    """None without Vulkan's loader."""
    allow_every_driver()
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    info, instance = (ctypes.c_uint32 * 16)(_INSTANCE_INFO), ctypes.c_void_p()
    if vulkan.vkCreateInstance(info, None, ctypes.byref(instance)):
        return []
    count, handles = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        count.value = 0
    found = []
    for handle in handles[: count.value]:
        device = _Properties()
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), ctypes.byref(device))
        name = device.name.decode(errors="replace")
        found.append({"name": name, "is_software": device.type == _CPU_DEVICE})
    vulkan.vkDestroyInstance(instance, None)
    return found


def allow_every_driver() -> None:
    """Without this, a Raspberry Pi 5's driver states limits that are too low for WebGPU."""
    os.environ.setdefault("V3D_WEBGPU_OVERRIDE", "1")
