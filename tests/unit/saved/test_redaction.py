"""Secrets are removed from command lines, text and saved data, and nothing else is."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.saved.format import Contents, Header
from tb_debugger_plugin.saved.redaction import REDACTED, Redactor
from tb_debugger_plugin.saved.run_format import RunContents

FIXTURES = Path(__file__).parents[2] / "fixtures"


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
