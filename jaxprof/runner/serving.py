"""What runs on the other machine: over SSH in the agent, or on a cluster in a job."""

import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxprof.backends.protocol import Progress
from jaxprof.errors import JaxprofError
from jaxprof.request import Request
from jaxprof.results.profile import Case
from jaxprof.runner.executors.protocol import Outcome
from jaxprof.runner.executors.this_process import ThisProcess
from jaxprof.runner.plan import plan
from jaxprof.runner.submission import check_before_building, check_files_used
from jaxprof.runner.travelling import Failure, Message, request_of, share_of, to_text
from jaxprof.sources.named_files import given_files


def measure(job: Mapping[str, Any], send: Callable[[str], None], progress: Progress) -> None:
    """`job` has the request, the keys of the cases to measure, and their `Share`."""
    try:
        request = checked_request(job)
        specs = [spec for spec in plan(request) if spec.key in job["keys"]]
        for outcome in ThisProcess(request.sampling, progress, share_of(job["share"])).run(specs):
            send(to_text(Message.of(_for_the_sender(outcome, request, job.get("root")))))
    except JaxprofError as error:
        send(to_text(Message(failure=Failure.of(error))))


def _for_the_sender(outcome: Outcome, request: Request, root: str | None) -> Outcome:
    """`root` is the folder below which a host has the files that were sent to it."""
    model = outcome.model
    if model and model.files and request.submission:
        check_files_used(request.submission, model.files)
    if model and model.files and root:
        # The sender knows its inputs and weights, some of which it wrote only to send them.
        given = {str(file) for file in given_files(request.model) if file.is_relative_to(root)}
        model = replace(model, files=model.files.as_sent_from(root, given))
    return replace(outcome, case=outcome.case and on_this_node(outcome.case), model=model)


def measure_in_job(job: Mapping[str, Any]) -> bytes:
    """Its one case has one message."""
    messages: list[str] = []
    measure(job, messages.append, lambda *_: None)
    return messages[0].encode()


def checked_request(job: Mapping[str, Any]) -> Request:
    """Raises RequestError if the model has been edited since a cluster's job was submitted."""
    request = replace(request_of(job["request"]), submission=job.get("submission"))
    if request.submission:
        check_before_building(request.submission, request.model)
    return request


def on_this_node(case: Case) -> Case:
    return replace(case, location=os.environ.get("SLURMD_NODENAME") or socket.gethostname())
