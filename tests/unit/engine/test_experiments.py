"""The state of the command `examine`, with a link that only notes what it is told."""

import pytest
from msgspec import structs

from tb_debugger_plugin.engine import commands, intake, views
from tb_debugger_plugin.engine.debugger import Debugger
from tb_debugger_plugin.engine.link import Capabilities
from tb_debugger_plugin.schema import messages
from tb_debugger_plugin.schema.control import Plan, Stop
from tb_debugger_plugin.schema.health import Checklist, Examined

START = Stop(1, "step_start", 7, "Start of step 7", next_step=8)
CHECKLIST = Checklist(7, (Examined("sees_future", "passed"),))


class Attached:
    client = "native"

    def __init__(self, debugger=None, runs_experiments=True):
        self.capabilities = Capabilities(can_pause=True, runs_experiments=runs_experiments)
        self.debugger = debugger or Debugger(1 << 20)
        self.program = intake.greet(self.debugger, self, messages.Hello(str(id(self)), messages.Launch("train.py")))

    def send(self, orders):
        self.orders = orders

    def resume(self, stop, orders, let_through):
        self.orders = orders

    def tell(self, *news):
        for each in news:
            intake.receive(self.debugger, self.program, each)
        return self

    def command(self, action):
        commands.run(self.debugger, self.program, commands.Command(action, self.program.stop and self.program.stop.id))

    @property
    def experiments(self):
        return views.state(self.debugger, self.program, None, 0, False).program.experiments


def test_the_command_is_taken_once_shows_its_progress_and_leaves_nothing_armed():
    link = Attached().tell(messages.Stopped(START))
    command = commands.Command("examine", link.program.stop.id)
    commands.run(link.debugger, link.program, command)
    with pytest.raises(commands.Stale):
        commands.run(link.debugger, link.program, command)
    with pytest.raises(ValueError, match="pause the program"):
        link.command("examine")
    link.tell(running := messages.Examining("sees_future", 0, 4))
    assert (link.experiments.is_awaited, link.experiments.running) == (True, running)

    link.tell(messages.Checked(CHECKLIST), messages.Stopped(Stop(2, "examined", 7, "")))
    assert structs.astuple(link.experiments) == ("", False, None)
    assert views.health(link.program).checklist == CHECKLIST
    link.command("continue")
    assert (link.orders.plan, link.orders.until_nan) == (Plan("continue"), False)


@pytest.mark.parametrize(
    ("changes", "step"),
    [({}, 7), ({"reason": "breakpoint"}, 8), ({"reason": "pause", "part": 1}, 8), ({"batch": 0}, 8)],
)
def test_every_rank_is_told_which_step_will_be_recorded_whole(changes, step):
    paused = Attached().tell(messages.Joined("job", 0), messages.Stopped(structs.replace(START, **changes)))
    waiting = Attached(paused.debugger).tell(messages.Joined("job", 1))
    paused.command("examine")
    assert paused.orders.plan == waiting.orders.plan == Plan("examine", step)


def test_a_program_that_ends_first_still_owes_its_checklist():
    link = Attached().tell(messages.Stopped(START))
    link.command("examine")
    link.tell(messages.Goodbye("ended"))
    assert link.experiments.is_awaited and "run it again" in link.experiments.why_not


def test_a_program_that_cannot_experiment_stays_at_its_stop():
    link = Attached(runs_experiments=False).tell(messages.Stopped(START))
    with pytest.raises(ValueError, match="only a program attached"):
        link.command("examine")
    assert link.program.stop
