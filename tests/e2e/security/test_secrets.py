"""No secret reaches a file or the terminal, ordinary values stay, and only the owner can read what is saved."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.accounts import STRANGER, as_user

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.saved.format import Contents, Header
from tb_debugger_plugin.saved.redaction import REDACTED, Redactor
from tb_debugger_plugin.saved.run_format import RunContents

FIXTURES = Path(__file__).parents[2] / "fixtures"
# Each secret has "hush" in it, and nothing else has.
JOB = """
import argparse, os, sys, types
import numpy as np, torch
torch.manual_seed(0)
parser = argparse.ArgumentParser()
parser.add_argument("--hf-token")
args, rest = parser.parse_known_args()
copied, from_environment = args.hf_token, os.environ.pop("WANDB_API_KEY")
address_part = os.environ["DATABASE_URL"].split(":")[2].split("@")[0]
long_line = "x" * 190 + copied
secrets = {"db": "hushone", "nested": ["hu" + "shtwo"]}
api_keys = ["hush-three", "hush-four"]
config = types.SimpleNamespace(http={"headers": {"Authorization": "Bearer hush5five"}}, max_tokens=512)
pairs = [("X-Api-Key", "hu" + "shsix")]
url = "https://me:hushseven@example.org/data?access_token=hush8&page=2"
users = {copied: "by its token"}
strings, as_bytes = np.array([copied, "kept"]), copied.encode()
eos_token, tokens, sort_key = "</s>", ["the", "secret", "is"], "length"
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
raise RuntimeError(f"cannot log in with {copied} or {from_environment} at {url}")
"""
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


def test_a_stop_and_its_report_hold_no_secret_and_keep_ordinary_values(warm, script, tmp_path):
    (tmp_path / "out").mkdir()
    flags = "--break-on=exception", "--save=out/stops", "--report=out/report.json"
    process = warm("torch", "tb-debugger", "check", *flags, script(JOB), *ARGUMENTS, env=ENVIRONMENT)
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
    (folder / "job.py").write_text(JOB)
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


def test_recordings_and_their_diff_hold_no_secret(warm, script, tmp_path):
    job = script(JOB)
    for name, more in (("a", []), ("b", ["--api-keys", "hush14", "hush15", "--fast"])):
        warm("torch", "tb-debugger", "record", f"--out=out/{name}", job, *ARGUMENTS, *more, env=ENVIRONMENT).finish()
    printed = warm("torch", "tb-debugger", "diff", "--report=out/diff.json", "out/a", "out/b").finish()
    assert leaks(tmp_path / "out") == [] and "hush" not in printed and "--max_tokens=512" in printed


def test_diff_hides_the_secrets_of_a_recording_that_was_written_with_them(warm, tmp_path):
    runs = shutil.copytree(FIXTURES / "run-format-1", tmp_path / "runs")
    header = json.loads((runs / "after/run.json").read_text())
    (runs / "after/run.json").write_text(json.dumps(header | {"command": ["train.py", *ARGUMENTS]}))
    printed = warm("torch", "tb-debugger", "diff", "--report=diff.json", runs / "before", runs / "after").finish(3)
    assert "--hf-token" in printed and "hush" not in printed + (tmp_path / "diff.json").read_text()


def test_no_other_account_can_read_a_stop_a_recording_or_a_report(warm, script):
    job = script("import os; os.umask(0)", JOB)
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


@pytest.mark.parametrize(
    "marked",
    [
        "--token <abcd> --lr 0.1 --password=<pw> --wandb-key <0a1b2c3d4e> --api-keys <one> <two> --name x",
        "+hub.token=<abcd> HUB.TOKEN <efgh> --url=https://me:<p@ss>@host/x?sig=<a1b2c3d4e5>",
        '--config={"api_key":"<abcd>","lr":"high"} --opts=a=1,password=<abcd> <hf_abcdefghijklmnopqrstuvwxyz>',
        "--use_auth_token --fp16 --use_auth_token True --max_tokens 512 --eos_token STOP --pad-token=[PAD] --token 7",
        "--tokenizer HuggingFaceTB/SmolLM2-135M --sort_key length --key resnet152 --password-file pw.txt --author me",
    ],
)
def test_a_command_line_loses_its_secrets_and_nothing_else(marked):
    hidden = Redactor().command(re.sub("[<>]", "", marked).split())
    assert hidden == re.sub("<.*?>", REDACTED, marked).split() == Redactor().command(hidden)


@pytest.mark.parametrize(
    "marked",
    [
        'os.environ["HF_TOKEN"] = "<abcd>"; password: str = \'<a b>\'; login(user="me", apiKey="<k>")',
        'parser.add_argument("--token", default="<a1b2c3d4e5>", help="the token to use")',
        'credentials = {"user": "<me>", "pass": "<word>"}; auth=("<me>", "<word>")',
        'connect("host=db password=<word> port=5") # curl -H "Authorization: Bearer <abc.def>" --token <ab12cd>',
        "login(token=args.token, password=password, key=jax.random.key(0), secret=secrets[0])",
        'headers = {"Authorization": f"Bearer {token}"}; url = f"https://{user}:{password}@host:80/a@b"',
        'def f(token: jnp.int32, key: Array, password: str): return ["password", "username"] # Basic example',
        'if token == "hello" or key == "input_ids": eos_token, keys = "END", ["attention_mask", "conv1x1"]',
        "AutoModelForSequenceClassification.from_pretrained(name, token=True); key=lambda x: x.weight2000",
    ],
)
def test_text_loses_its_secrets_and_nothing_else(marked):
    assert Redactor().text(re.sub("[<>]", "", marked)) == re.sub("<.*?>", REDACTED, marked)


@given(st.text(st.characters(exclude_categories=["Z", "Cc"]), max_size=300), st.text(max_size=30), st.integers(6, 99))
def test_a_known_secret_goes_however_it_is_spelled_or_cut(rest, around, cut):
    secret, redactor = f"hush-1{rest}", Redactor()
    redactor.learn([], {"API_KEY": secret})
    for spelled in (secret, repr(secret), json.dumps(secret), repr("x" * 200 + secret[:cut]) + "…"):
        assert "hush" not in redactor.text(around + spelled)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("format1-torch/stop.json", Header),
        ("format1-torch/contents.json", Contents),
        ("format1-keras/contents.json", Contents),
        ("run-format-1/before/contents.json", RunContents),
    ],
)
def test_a_password_that_is_an_ordinary_word_damages_nothing_but_text(file, kind):
    text, redactor = (FIXTURES / file).read_text(), Redactor()
    redactor.command(["--passwords", *set(re.findall(r"\w{4,}", text))])
    before, after = json.loads(text), redactor.data(json.loads(text))
    assert after != before and msgspec.convert(after, kind, str_keys=True)
    for field in before.keys() & {"tensors", "catalog", "settings", "batch", "aliases", "steps", "digests"}:
        assert after[field] == before[field]
