"""What the log says of findings."""

import re

from tb_debugger_plugin.agent.error_boundary import ErrorBoundary
from tb_debugger_plugin.agent.health.findings import Findings
from tb_debugger_plugin.agent.uplink.publisher import Publisher
from tb_debugger_plugin.schema.control import Breakpoint
from tb_debugger_plugin.schema.health import Finding


def test_a_finding_that_comes_and_goes_does_not_flood_the_log_which_ends_right(capfd):
    findings = Findings(Publisher(), ErrorBoundary(detach=None))
    finding = Finding("dead_relu", "fc", "Dead.", 3, None, Breakpoint("fc"))
    for _ in range(20):
        findings.add(finding)
        findings.flush()
        findings.withdraw(finding.key)
        findings.flush()
    findings.sum_up()
    said = re.findall(r"finding dead-relu,? (seen|no longer holds for fc)", capfd.readouterr().err)
    assert said == ["seen", "no longer holds for fc"] * 2
