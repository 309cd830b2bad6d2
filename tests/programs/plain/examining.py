"""Runs the experiments on many small jobs in one process, under `tb-debugger check`, and prints a line for each job."""

import json
import linecache
import sys

import msgspec

from tb_debugger_plugin.agent.experiments.examination import EXPERIMENTS, examine
from tb_debugger_plugin.launch.attachment import Attachment


def examine_each(jobs, at_update=3):
    """Run the jobs that the command line names, or all. Each is a function that makes at least so many updates."""
    session = Attachment.current.session
    faults, findings = session.faults, session.program.findings
    check = faults._check_for_spike

    for name in sys.argv[1:] or jobs:
        updates = []

        def examine_and_check(adapter, update, name=name, updates=updates):
            updates.append(None)
            if len(updates) == at_update:
                results = examine(session.program, adapter, lambda rule: None)
                found = [each for each in findings.standing.values() if each.rule in EXPERIMENTS]
                for each in found:
                    findings.withdraw(each.key)
                outcomes = {each.rule: [each.outcome, each.text] for each in results}
                print(json.dumps({"job": name, **outcomes, "findings": list(map(_with_source, found))}), flush=True)
            return check(adapter, update)

        faults._check_for_spike = examine_and_check
        jobs[name]()


def _with_source(finding):
    source = linecache.getline(finding.line.file, finding.line.line).strip() if finding.line else ""
    return msgspec.to_builtins(finding) | {"source": source}
