"""Decodes an xplane's events a few at a time. All at once, they take several times the file."""

from collections.abc import Iterator
from io import BufferedIOBase
from typing import IO, Any

from jaxprof.protos import DecodeError, XLine, XSpace

_BATCH_BYTES = 2**16
# Protobuf's wire types. A field's key is its number, shifted by three bits, and its wire type.
_VARINT, _WITH_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class XplaneReader:
    """`space` holds all but the events. Damage raises DecodeError, here or in `events_of`."""

    def __init__(self, stream: BufferedIOBase | IO[bytes]) -> None:
        self._stream = stream
        self._batches: list[list[range]] = []  # for each line, where its events lie in the file
        self.space = XSpace()
        data = stream.read()
        for in_plane in _split(data, range(len(data)), self.space, "planes"):
            plane = self.space.planes.add()
            for in_line in _split(data, in_plane, plane, "lines"):
                line = plane.lines.add()
                batches = _batches(data, in_line, line)
                line.id = len(self._batches)
                self._batches.append(batches)

    def events_of(self, line: Any) -> Iterator[Any]:
        for batch in self._batches[line.id]:
            self._stream.seek(batch.start)
            yield from XLine.FromString(self._stream.read(len(batch))).events


def _split(data: bytes, part: range, message: Any, field: str) -> Iterator[range]:
    """Where each member of a repeated field lies. The other fields are decoded into `message`."""
    for _, content, stop in _members(data, part, message, field):
        yield range(content, stop)


def _batches(data: bytes, part: range, line: Any) -> list[range]:
    """Splits a line into runs of whole events. Each run can be decoded as a line of its own."""
    batches, first, last = [], part.start, part.start
    for start, _, stop in _members(data, part, line, "events"):
        if start != last or stop - first > _BATCH_BYTES:
            batches.append(range(first, last))
            first = start
        last = stop
    return [*batches, range(first, last)]


def _members(data: bytes, part: range, message: Any, field: str) -> Iterator[tuple[int, int, int]]:
    """For each member of a repeated field: where its key and content begin, and where it stops."""
    wanted = message.DESCRIPTOR.fields_by_name[field].number << 3 | _WITH_LENGTH
    start, end = part.start, part.stop
    while start < end:
        if data[start] == wanted and start + 1 < end and data[start + 1] < 0x80:  # a short member
            key, content, stop = wanted, start + 2, start + 2 + data[start + 1]
        else:
            key, content, stop = _field(data, start)
        if stop > end:
            raise DecodeError("A field runs past the end of its message.")
        if key == wanted:
            yield start, content, stop
        else:
            message.MergeFromString(data[start:stop])
        start = stop


def _field(data: bytes, start: int) -> tuple[int, int, int]:
    """A field's key, where its content begins, and where it stops."""
    key, content = _varint(data, start)
    if key & 7 == _WITH_LENGTH:
        length, content = _varint(data, content)
        return key, content, content + length
    if key & 7 == _VARINT:
        return key, content, _varint(data, content)[1]
    return key, content, content + _FIXED_SIZES.get(key & 7, len(data))


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """A varint's value, and where it stops. Protobuf's own function for this is private."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError("A number has no end.")
