"""What XLA's GPU runtime will launch, by its own plan and not by jaxprof's reading of the HLO."""

import re

# "    011: kCustomKernel [prev=...". A loop's condition and body are indented by four.
_THUNK = re.compile(r"^( *)(\d+): (k\w+)", re.M)
_ANNOTATION = re.compile(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)')


def planned_kernels(dump, trips):
    """The names that a trace would give them, in order. Each loop goes round `trips` times."""
    (sequence,), (metadata,) = dump.glob("*thunk_sequence*"), dump.glob("*thunk_metadata*")
    names = {int(number): name for name, number in _ANNOTATION.findall(metadata.read_text())}
    # The runtime skips the condition of a loop whose trips it knows.
    plan = re.sub(r"condition:.*?body:", "", sequence.read_text(), flags=re.S)
    blocks = []
    for indent, number, kind in _THUNK.findall(plan):
        if not indent:
            blocks.append(([], trips) if kind == "kWhile" else ([names[int(number)]], 1))
        elif len(indent) == 4 and blocks[-1][1] > 1:
            blocks[-1][0].append(names[int(number)])
    return [name for block, times in blocks for name in block * times]
