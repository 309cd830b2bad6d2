"""A linear regression in NumPy that is its own adapter, so that the agent can be tested without a process."""

import numpy as np

from tb_debugger_plugin.agent import contract
from tb_debugger_plugin.agent.contract.reruns import Outcome, RecordedPass, RowSources
from tb_debugger_plugin.agent.faults.nonfinite.origins import Flow, TracedOp
from tb_debugger_plugin.agent.faults.options import FaultOptions
from tb_debugger_plugin.agent.session import Session
from tb_debugger_plugin.agent.values import State, Value
from tb_debugger_plugin.schema.catalog import TensorInfo

ROWS, FEATURES = 16, 4


@np.errstate(all="ignore")
def loss_and_gradient(weight, x, y):
    error = x @ weight - y
    return float(np.mean(error**2)), 2 * x.T @ error / len(y)


class Pass(RecordedPass):
    size, can_run = ROWS, True

    def __init__(self, weight, batch):
        self._weight, self._batch = weight, batch

    def rows(self, count):
        return [each[:count].copy() for each in self._batch]

    def run(self, batch, *, gradients=False, outputs=False):
        loss, gradient = loss_and_gradient(self._weight, *batch)
        return Outcome(loss, float(np.linalg.norm(gradient)))

    def row_sources(self, guilty):
        return RowSources()


class LeastSquares(contract.Replays):
    """Trains under a session of its own, and lists the steps whose updates were `skipped`."""

    def __init__(self, seed=0, can_replay=True, break_on=("spike",), on_fault="skip", **options):
        self.random, self.weight, self.rate = np.random.default_rng(seed), np.zeros(FEATURES), 0.05
        self.step, self.skipped, self._can_replay = 0, [], can_replay
        options = FaultOptions(frozenset(break_on), on_fault, **options)
        self.session = Session(options, detach=lambda: None, has_server=False)
        self.session.program.set_adapters([self])
        self.session.optimizer_made(self)
        self.session.listing.declare(TensorInfo("output", "activation", "linear"))

    def batch(self, offset=0.0):
        """Returns ordinary examples, or ones whose targets are off by about `offset`, which no weight can mend."""
        x = self.random.normal(size=(ROWS, FEATURES))
        return x, x.sum(1) + self.random.normal(size=ROWS) / 10 + offset * self.random.uniform(0.8, 1.2, ROWS)

    def train(self, steps, batch_at=lambda step: None):
        for _ in range(steps):
            self.update(batch_at(self.step) or self.batch())
        return self

    @np.errstate(all="ignore")
    def update(self, batch):
        agent, self._batch = self.session, batch
        loss, gradient = loss_and_gradient(self.weight, *batch)
        self._gradient, is_skipped = gradient, False
        with agent.error_boundary:
            agent.model_called(contract.ModelCall("model", records_gradients=True))
            if agent.demand.samples_health:
                agent.health.output("output", Value(batch[0] @ self.weight))
            agent.backward_began()
            agent.backward_ended()
            agent.update_began(self)
            if agent.demand.samples_health:
                agent.health.updating(["w"], {"w.grad": Value(gradient)}, None)
            suspects = [contract.Suspect("gradient", "w.grad", gradient)]
            numbers = {"loss": loss, "norm": float(np.linalg.norm(gradient)), "learning_rate": self.rate}
            is_skipped = agent.faults.check(self, contract.Update(suspects, **numbers))
        if is_skipped:
            self.skipped.append(self.step)
        else:
            self.weight = self.weight - self.rate * gradient
        with agent.error_boundary:
            agent.update_ended(self)
        self.step += 1

    def state(self):
        yield State("w", "weight", lambda: Value(self.weight))

    def first_nonfinite(self, suspects):
        return next((each for each in suspects if Value(each.tensor).flaws()), None)

    def find_origin(self, suspect):
        x, gradient = Value(self._batch[0]), Value(self._gradient)
        flows = [Flow(Value(np.zeros(1)).flaws(), x)]
        return contract.OriginTrace(TracedOp("matmul", "matmul", "backward", (), gradient.flaws(), gradient, flows))

    def replay_pass(self, measure):
        if not self._can_replay:
            return contract.ReplayedPass("its weights are sharded")
        output = "output", Value(self._batch[0] @ self.weight), self.session.moment
        return contract.ReplayedPass(tensors=[output], recorded=self.latest_pass())

    def latest_pass(self):
        return Pass(self.weight, self._batch) if self._can_replay else None

    def watch(self, name, tensor):
        return False

    def defer(self, request):
        return False

    def program_ended(self):
        pass
