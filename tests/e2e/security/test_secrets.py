"""No secret reaches a file or the terminal, ordinary values stay, and only the owner can read what is saved."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.accounts import STRANGER, as_user
from support.harness import PROGRAMS

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.saved.redaction import REDACTED

FIXTURES = Path(__file__).parents[2] / "fixtures"
# Each secret has "hush" in it, and nothing else has.
JOB = PROGRAMS / "pytorch" / "careless_job.py"
ARGUMENTS = (
    "--hf-token",
    "hushnine",
    "--db-password=hush'ten",
    "hub.token=hush11",
    "--max_tokens=512",
    "--eos_token=</s>",
)
ENVIRONMENT = {
    "WANDB_API_KEY": "hush12",
    "DATABASE_URL": "postgres://me:hush13@db/x",
    "TOKENIZERS_PARALLELISM": "false",
}


def leaks(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    return [(path.name, each) for path in files for each in re.findall(rb".{,30}hush.{,9}", path.read_bytes())]


def test_a_stop_and_its_report_hold_no_secret_and_keep_ordinary_values(warm, tmp_path):
    (tmp_path / "out").mkdir()
    flags = "--break-on=exception", "--save=out/stops", "--report=out/report.json"
    process = warm("torch", "tb-debugger", "check", *flags, JOB, *ARGUMENTS, env=ENVIRONMENT)
    process.finish(3)
    assert leaks(tmp_path / "out") == [] and "hush" not in process.stderr.partition("tb-debugger:")[2]
    stop = tbdbg.load(tmp_path / "out/stops")
    assert stop.report["cause"].startswith(f"cannot log in with {REDACTED} or {REDACTED} at https://me:{REDACTED}@ex")
    assert json.loads((stop.path / "stop.json").read_text())["launch"]["arguments"][-2:] == list(ARGUMENTS[-2:])
    *_, frame = json.loads((stop.path / "contents.json").read_text())["frames"].values()
    found = {each["variable"]["name"]: each for each in frame["variables"]}
    assert (found["eos_token"]["literal"], found["sort_key"]["literal"]) == ("'</s>'", "'length'")
    assert [each["literal"] for each in found["tokens"]["parts"]] == ["'the'", "'secret'", "'is'"]
    assert found["config"]["parts"][1]["literal"] == "512"
    source = (stop.path / "contents.json").read_text()
    assert r"parser.add_argument(\"--hf-token\")" in source and "from_environment = args.hf_token," in source


@pytest.mark.parametrize("rest", ["", ",lr=0.1"])
def test_a_folder_that_is_named_after_the_arguments_gives_no_secret_away(warm, tmp_path, rest):
    token = "hush8Zq1xT0r4mW2"
    (folder := tmp_path / f"hub.token={token}{rest}").mkdir()
    (folder / "job.py").write_text(JOB.read_text())
    job, environment = (folder / "job.py", "--hf-token", token), ENVIRONMENT | {"PWD": str(folder)}
    (out := folder / "out").mkdir()
    flags = "--break-on=exception", f"--save={out}/stops", f"--report={out}/report.json", f"--findings={out}/found.json"
    warm("torch", "tb-debugger", "check", *flags, *job, env=environment).finish(3)
    warm("torch", "tb-debugger", "record", f"--out={out}/run", *job, env=environment).finish()
    warm("torch", "tb-debugger", "diff", f"--report={out}/diff.json", out / "run", out / "run").finish()
    assert leaks(out) == []
    stop, file = tbdbg.load(out / "stops"), str(job[0]).replace(token, REDACTED)
    assert json.loads((stop.path / "stop.json").read_text())["stop"]["stack"][-1]["file"] == file
    assert file in json.loads((stop.path / "contents.json").read_text())["sources"]


def test_recordings_and_their_diff_hold_no_secret(warm, tmp_path):
    for name, more in (("a", []), ("b", ["--api-keys", "hush14", "hush15", "--fast"])):
        warm("torch", "tb-debugger", "record", f"--out=out/{name}", JOB, *ARGUMENTS, *more, env=ENVIRONMENT).finish()
    printed = warm("torch", "tb-debugger", "diff", "--report=out/diff.json", "out/a", "out/b").finish()
    assert leaks(tmp_path / "out") == [] and "hush" not in printed and "--max_tokens=512" in printed


def test_diff_hides_the_secrets_of_a_recording_that_was_written_with_them(warm, tmp_path):
    runs = shutil.copytree(FIXTURES / "run-format-1", tmp_path / "runs")
    header = json.loads((runs / "after/run.json").read_text())
    (runs / "after/run.json").write_text(json.dumps(header | {"command": ["train.py", *ARGUMENTS]}))
    printed = warm("torch", "tb-debugger", "diff", "--report=diff.json", runs / "before", runs / "after").finish(3)
    assert "--hf-token" in printed and "hush" not in printed + (tmp_path / "diff.json").read_text()


def test_no_other_account_can_read_a_stop_a_recording_or_a_report(warm, script):
    job = script("import os; os.umask(0)", JOB.read_text())
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        flags = "--break-on=exception", f"--save={folder}/stops", f"--report={folder}/report.json"
        warm("torch", "tb-debugger", "check", *flags, job, *ARGUMENTS, env=ENVIRONMENT).finish(3)
        warm("torch", "tb-debugger", "record", f"--out={folder}", job, *ARGUMENTS, env=ENVIRONMENT).finish()
        files = [each for each in folder.rglob("*") if each.is_file()]
        assert len(files) == 8 and {each.stat().st_mode & 0o777 for each in files} == {0o600}
        (folder / "open").write_text("to all")
        command = [*as_user(STRANGER, reads_everything=False), "cat", folder / "open", *files]
        assert subprocess.run(command, capture_output=True, check=False).stdout == b"to all"


def test_a_stop_of_another_account_is_said_to_be_unreadable(python, tmp_path):
    as_user(STRANGER)
    code = "import os, sys, tb_debugger_plugin.api as api; os.setuid(int(sys.argv[1])); api.load(sys.argv[2])"
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        shutil.copytree(FIXTURES / "format1-torch", f"{name}/stop-1")
        os.chmod(f"{name}/stop-1", 0o700)
        process = python("-c", code, STRANGER, name)
        process.finish(1)
    assert "stop-1: only its owner can" in process.stderr
