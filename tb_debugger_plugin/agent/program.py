"""What the agent knows of the program that it runs in."""

import threading
from collections.abc import Callable, Iterator

from ..schema import messages
from ..schema.catalog import Line
from .contract import Adapter, FollowsSteps, HasMutableState, Job
from .error_boundary import ErrorBoundary
from .faults.options import FaultOptions
from .health.findings import Findings
from .launch_facts import this_launch
from .program_step import ProgramStep
from .setup import Setup
from .steps import Steps
from .timeline import TimelineRecorder
from .uplink.publisher import Publisher
from .values import State


class Program:
    """The facts that all of the agent's parts read. They change only through the methods of their owners."""

    def __init__(self, options: FaultOptions, detach: Callable[[], None], has_server: bool, is_observed: bool) -> None:
        self.launch = this_launch()
        self.error_boundary = ErrorBoundary(detach)
        self.lock = threading.RLock()  # Backward passes and replicas run on other threads.
        self.publisher = publisher = Publisher()
        self.setup = Setup(options, has_server, is_observed, lambda: publisher.is_connected)
        self.steps = Steps()
        self.findings = Findings(publisher, self.error_boundary)
        self.timeline = TimelineRecorder()
        self.adapters: list[Adapter] = []
        # Every step asks for these two kinds of adapter, so they are kept sorted out.
        self.step_followers: list[FollowsSteps] = []
        self.mutable_states: list[HasMutableState] = []
        self.program_step = ProgramStep(self.steps, self.adapters)
        self.job: Job | None = None
        # The thread that runs the training loop. A framework's own threads have none of the user's frames.
        self.training_thread = threading.get_ident()
        # By layer or op of a functional model that runs none of the user's code: the line that wired it in.
        self.wired_at: dict[str, tuple[Line, ...]] = {}

    @property
    def rank(self) -> int | None:
        return self.job.rank if self.job else None

    def set_adapters(self, adapters: list[Adapter]) -> None:
        self.adapters[:] = adapters
        self.step_followers = FollowsSteps.among(adapters)
        self.mutable_states = HasMutableState.among(adapters)

    def state(self) -> Iterator[State]:
        """List the weights, buffers, gradients and optimizer state of every framework."""
        for adapter in self.adapters:
            yield from adapter.state()

    def train_on_this_thread(self) -> None:
        self.training_thread = threading.get_ident()

    def layer_wired(self, layer: str, stack: tuple[Line, ...]) -> None:
        self.wired_at[layer] = stack

    def joined_job(self, job: Job, timeout: str) -> None:
        self.job = job
        self.findings.publish_again()  # Each rank has a file of its own.
        self.publisher.stand("job", messages.Joined(job.id, job.rank))
        text = f"Ranks that run on wait for the paused ones at their next collective op, which times out {timeout}."
        self.publisher.notice("collective_timeout", text)
