"""Times a network with jaxprof and by hand, in turn. Takes NETWORK TURNS SAMPLES.

A machine's speed drifts within seconds, so the two must alternate closely, in one process. It
prints each turn's medians as JSON.
"""

import json
import sys

import jaxprof
from benchmarks import by_hand

network, turns, samples = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
measure_by_hand = by_hand.prepare(network)
measure_by_hand(1)
results = []
for _ in range(turns):
    run = jaxprof.profile(network, runs=samples, in_model=False, save=False)
    results.append([{row.layer: row.alone_ms for row in run.rows}, measure_by_hand(samples)])
print(json.dumps(results))
