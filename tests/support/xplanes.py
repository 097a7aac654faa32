"""Stands in for an NVIDIA GPU's profiler: writes the xplane that it would, with given times."""

from jaxprof.protos import XSpace

MICROSECOND = 1_000_000


class Plane:
    def __init__(self, space, name):
        self.message = space.planes.add(name=name)
        self._ids, self._lines = {}, {}

    def add(self, line, name, start_us, duration_us, **stats):
        if line not in self._lines:
            self._lines[line] = self.message.lines.add(id=len(self._lines), name=line)
        event = self._lines[line].events.add(
            metadata_id=self._id(self.message.event_metadata, "event", name),
            offset_ps=round(start_us * MICROSECOND),
            duration_ps=round(duration_us * MICROSECOND),
        )
        self.add_stats(event, stats)

    def add_stats(self, holder, stats):
        kinds = {int: "int64_value", float: "double_value", str: "str_value", bytes: "bytes_value"}
        for name, value in stats.items():
            number = self._id(self.message.stat_metadata, "stat", name)
            holder.stats.add(metadata_id=number, **{kinds[type(value)]: value})

    def _id(self, entries, sort, name):
        if (sort, name) not in self._ids:
            number = self._ids[sort, name] = len(self._ids) + 1
            entries.add(key=number, value={"id": number, "name": name})
        return self._ids[sort, name]


class NvidiaTrace:
    PROGRAM_ID = 7

    def __init__(self, module_name=""):
        self.space, self.module_name = XSpace(), module_name
        self.host = Plane(self.space, "/host:CPU")
        self.gpu = Plane(self.space, "/device:GPU:0")
        self.now = self._launches = 0

    def kernel(self, hlo_op, duration_us, *, name=None, stream=14, gap_us=0):
        """A negative gap makes it overlap the kernel before."""
        self._launches += 1
        self.now += gap_us
        launch = {"correlation_id": self._launches}
        self.host.add("python", "cuLaunchKernel", self._launches / 1000, 0, **launch)
        labels = {"hlo_op": hlo_op, "hlo_module": self.module_name, "program_id": self.PROGRAM_ID}
        stats = {"kernel_details": "regs:32", **launch, **(labels if hlo_op else {})}
        name = name or hlo_op.replace(".", "_")
        self.gpu.add(f"Stream #{stream}(Compute)", name, self.now, duration_us, **stats)
        # The profiler's derived lines repeat the time of the streams.
        self.gpu.add("XLA Ops", name, self.now, duration_us, **stats)
        self.now += duration_us

    def copy(self, duration_us):
        self.gpu.add("Stream #14(MemcpyD2D)", "MemcpyD2D", self.now, duration_us, memcpy_details="")
        self.now += duration_us

    def embed(self, module_bytes):
        """The HLO, under a key that is not the program's ID, as current JAX writes it."""
        plane = Plane(self.space, "/host:metadata")
        length, size = b"", len(module_bytes)
        while size > 127:
            length, size = length + bytes([size & 127 | 128]), size >> 7
        proto = b"\n" + length + bytes([size]) + module_bytes
        entry = plane.message.event_metadata.add(key=1).value
        plane.add_stats(entry, {"program_id": self.PROGRAM_ID, "Hlo Proto": proto})
