"""Runs the experiments on many small jobs in one process, under `tb-debugger check`, and prints a line for each job."""

import json
import linecache
import sys

import msgspec

from tb_debugger_plugin.agent.experiments.examination import EXPERIMENTS, examine
from tb_debugger_plugin.launch.attachment import Attachment


def examine_each(jobs, at_update=3, fingerprint=lambda: None):
    """Run the jobs that the command line names, or all. Each is a function that makes at least so many updates."""
    session = Attachment.current.session
    faults, findings = session.faults, session.program.findings

    for name in sys.argv[1:] or jobs:
        updates = []

        def examine_in_turn(adapter, update, name=name, updates=updates):
            updates.append(None)
            if len(updates) == at_update:
                before = fingerprint()
                results = examine(session.program, adapter, lambda rule: None)
                found = [each for each in findings.standing.values() if each.rule in EXPERIMENTS]
                for each in found:
                    findings.withdraw(each.key)
                outcomes = {each.rule: [each.outcome, each.text] for each in results}
                outcomes["is_unharmed"] = fingerprint() == before
                print(json.dumps({"job": name, **outcomes, "findings": list(map(_with_source, found))}), flush=True)

        faults.on_healthy = [examine_in_turn]
        jobs[name]()


def _with_source(finding):
    source = linecache.getline(finding.line.file, finding.line.line).strip() if finding.line else ""
    return msgspec.to_builtins(finding) | {"source": source}
