"""Detach may arrive while a fault is being explained."""

from support.least_squares import LeastSquares

from tb_debugger_plugin.schema.control import Orders, Plan


class Detached(LeastSquares):
    def find_origin(self, suspect):
        self.session.demands.obey(Orders(Plan("detach")))
        return super().find_origin(suspect)


def test_the_report_says_why_the_program_did_not_pause(capfd):
    job = Detached(break_on=["nonfinite"], on_fault="pause")
    job.update(job.batch(float("nan")))
    assert job.skipped == [0]
    assert "The debugger was told to detach, so the update is skipped" in capfd.readouterr().err
