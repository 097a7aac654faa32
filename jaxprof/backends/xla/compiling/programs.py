"""Everything that a case is known to need before it runs, compiled in one go."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxprof.backends.xla.compiling.compiler import CompileJob, compile_all, piece_of
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.timing.untraced import empty_job
from jaxprof.graph.counting import CountingModel
from jaxprof.graph.in_place import donating_pieces
from jaxprof.graph.layers import LayerGraph, Piece
from jaxprof.graph.scoped import ScopedModel
from jaxprof.results.resources import Memory

# Runs are compared by this kernel's time, so it may never change.
_CALIBRATION_SHAPE = (256, 256)


class Programs:
    def __init__(
        self, graph: LayerGraph, device: Device, alone: bool, on_progress: Callable[[float], None]
    ) -> None:
        options, self.counting = graph.compiler_options, CountingModel(graph)
        self.job, empty = (
            CompileJob(graph.whole, ScopedModel(graph), options),
            empty_job(graph.whole),
        )
        counter = CompileJob(self.counting.piece, self.counting, options)
        pieces = donating_pieces(graph) if alone else {}
        steps = {step: CompileJob(piece, options=options) for step, piece in pieces.items()}
        floor = CompileJob(piece_of(lambda x: x + 1, ()))
        calibration = CompileJob(
            piece_of(lambda x: jnp.dot(x, x, precision="highest"), _CALIBRATION_SHAPE),
            is_local=True,
        )
        jobs = [self.job]
        if self.counting.branches:
            jobs.append(counter)
        jobs += steps.values()
        compiled = compile_all([*jobs, floor, calibration, empty], device, on_progress)

        self.model, self.empty = compiled[self.job], compiled[empty]
        self.counter = compiled.get(counter)  # if the model has any branches
        self.steps = {step: (job.piece, compiled[job]) for step, job in steps.items()}
        self.probes = [(floor, compiled[floor]), (calibration, compiled[calibration])]

    def memory(self) -> dict[Piece, Memory]:
        """Each program's memory, by the graph's own pieces."""
        programs = {step.piece: program for step, (_, program) in self.steps.items()}
        programs[self.job.piece] = self.model
        return {piece: program.memory for piece, program in programs.items() if program.memory}
