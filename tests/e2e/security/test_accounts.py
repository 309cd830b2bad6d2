"""Only the owner, or a holder of the token, reaches a debugger, and a program speaks to nobody else."""

import contextlib
import http.cookiejar
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from support.accounts import OWNER, STRANGER, as_user
from support.harness import BIN, PROGRAMS, Client, Refused, TensorBoard, free_port
from support.links import Forwarder
from support.written_stops import write_stop

from tb_debugger_plugin.protocol import peers

PROGRAM = "import tb_debugger_plugin as tbdbg\nprivate_words = 1\ntbdbg.step()"
ATTACH = "import sys, tb_debugger_plugin as tbdbg\ntbdbg.attach(sys.argv[1]).detach()"
CALLER = PROGRAMS / "plain" / "unchecking_client.py"
IMPOSTOR = PROGRAMS / "plain" / "impostor.py"


@pytest.fixture
def board_of(spawn, tmp_path):
    def start(user, *flags, **options):
        def popen(command, **keywords):
            return subprocess.Popen([*as_user(user), *command], **keywords)

        env = {"TMPDIR": str(tmp_path), **options.pop("env", {})}
        board = TensorBoard(tmp_path / "logs", *flags, popen=popen, env=env, **options)
        spawn.processes.append(board.process)
        return board.wait_until_up()

    return start


def test_both_ports_serve_the_owner_and_root_and_no_other_account(board_of, spawn):
    board = board_of(OWNER)
    arguments = sys.executable, CALLER, board.url
    for address in (board.address, f"127.0.0.1:{board.debugger_port}"):
        refused = spawn(*as_user(STRANGER), *arguments, address).result()
        assert refused == [403] * 5 + ["PERMISSION_DENIED"] * 3
    assert board.state()["programs"] == []
    served = spawn(*as_user(OWNER), *arguments, board.address).result()
    assert served == [True] * 6 + ["INVALID_ARGUMENT", True]


def test_a_forwarded_port_works_for_the_owner(board_of, spawn):
    board = board_of(OWNER)
    with contextlib.closing(Forwarder(board.debugger_port)) as port, contextlib.closing(Forwarder(board.port)) as web:
        spawn(*as_user(OWNER), sys.executable, "-c", ATTACH, port.address).finish()
        assert len(Client(f"http://{web.address}/").state()["programs"]) == 1


def test_a_token_lets_two_accounts_share_a_debugger(board_of, spawn):
    token = {"TB_DEBUGGER_TOKEN": "sesame"}
    board = board_of(OWNER, env=token)
    spawn(*as_user(STRANGER), sys.executable, "-c", ATTACH, board.address, env=token).finish()
    assert len(board.state()["programs"]) == 1


@pytest.mark.parametrize("token", ["", "open sesame"])
def test_a_program_sends_nothing_to_another_accounts_listener(spawn, script, token):
    address, env = f"localhost:{free_port()}", {"TB_DEBUGGER_TOKEN": token}
    impostor = spawn(*as_user(STRANGER), sys.executable, IMPOSTOR, address)
    impostor.wait_for("listening")
    waiting = spawn(BIN / "tb-debugger", "run", "--address", address, script(PROGRAM), env=env)
    running = spawn(BIN / "tb-debugger", "run", "--no-wait", "--address", address, script("input()"), env=env)
    running.wait_for("Nothing was sent")
    running.tell()
    running.finish()
    waiting.finish(2)
    impostor.kill()
    assert f"Nothing was sent to {address}" in waiting.stderr
    assert "chunk" not in impostor.stdout and "sesame" not in impostor.stdout
    assert ("challenge" in impostor.stdout) == bool(token)


@pytest.mark.parametrize("token", ["", "open sesame"])
def test_a_program_sends_nothing_beyond_loopback_without_a_proof(python, outer_address, token):
    address = f"{outer_address}:{free_port()}"
    impostor = python(IMPOSTOR, address)
    impostor.wait_for("listening")
    program = python("-c", ATTACH, address, env={"TB_DEBUGGER_TOKEN": token, "no_grpc_proxy": outer_address})
    program.finish(1)
    impostor.kill()
    assert "ConnectionError: Nothing was sent" in program.stderr
    assert "challenge" in impostor.stdout and "chunk" not in impostor.stdout and "sesame" not in impostor.stdout


@pytest.mark.xdist_group("default port")
@pytest.mark.parametrize("holder", [STRANGER, 0])
def test_run_starts_its_own_tensorboard_if_the_default_port_is_someone_elses(board_of, spawn, script, tmp_path, holder):
    theirs = board_of(holder, debugger_port=6064)
    (tmp_path / "own").mkdir()
    command, env = (*as_user(OWNER), BIN / "tb-debugger", "run", script(PROGRAM)), {"TMPDIR": str(tmp_path / "own")}
    ranks = [spawn(*command, env=env) for _ in range(2)]
    (url,) = set(re.findall(r"(http://\S+/)#debugger", "".join(each.wait_for("attached") for each in ranks)))
    assert url != theirs.url and Client(url).wait(lambda state: len(state["programs"]) == 2)
    assert "as 6064 is another account's" in ranks[0].stderr + ranks[1].stderr
    assert theirs.state()["programs"] == []


def test_beyond_loopback_the_routes_need_the_token_of_the_printed_link(start_tensorboard, outer_address, tmp_path):
    write_stop(tmp_path / "logs")
    env = {"TB_DEBUGGER_TOKEN": "sesame"}
    board = start_tensorboard("--bind_all", debugger_port=None, prefix="/behind", env=env)
    link = board.process.wait_for("token=").split()[-1]
    token, far = link.partition("token=")[2], Client(board.url.replace("localhost", outer_address))
    for query in ({}, {"token": "wrong"}, {"token": "é"}):
        with pytest.raises(Refused, match=r"403.*printed a link") as refusal:
            far.get("tab/saved", **query)
    kept = Path(re.search(r"the file (\S+)", refusal.value.body)[1])
    assert kept.read_text().strip() == link and kept.stat().st_mode & 0o777 == 0o600
    assert token not in refusal.value.body and "sesame" not in board.process.stderr
    assert far.get("tab/state", token=token) and far.get("tab/state", token="sesame")
    assert far.request("tab/state", headers={"Authorization": f"Bearer {token}"})
    assert board.saved_stops(1)  # The owner needs none on loopback.
    with pytest.raises(Refused, match="not this machine"):
        board.request("tab/state", headers={"Host": "rebound.example"})

    jar = http.cookiejar.CookieJar()
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(jar))
    assert browser.open(re.sub(r"//[^:]+", f"//{outer_address}", link, count=1)).url == f"{far.url}#debugger"
    assert len(json.load(browser.open(f"{far.url}data/plugin/debugger/tab/saved"))["rows"]) == 1
    cookie = {"Cookie": "; ".join(f"{each.name}={each.value}" for each in jar)}
    with pytest.raises(Refused, match="another site"):
        far.request("ack", headers=cookie | {"Origin": f"http://{outer_address}:1"})
    with pytest.raises(Refused, match="403"):  # It holds only from the address that it was given to.
        far.request("tab/state", headers=cookie | {"X-Forwarded-For": outer_address})
    board.process.popen.send_signal(15)
    board.process.finish()
    assert not kept.exists()


@pytest.mark.parametrize("asks_kernel", [True, False], ids=["kernel", "psutil"])
def test_a_listener_is_known_by_its_account(monkeypatch, spawn, asks_kernel):
    monkeypatch.setattr(peers, "_kernel_answers", lambda: asks_kernel)
    for user, expected in ((STRANGER, False), (os.geteuid(), True)):
        port = free_port()
        assert peers.listens_for_owner("localhost", port) is None
        spawn(*as_user(user), sys.executable, IMPOSTOR, f"localhost:{port}").wait_for("listening")
        assert peers.listens_for_owner("localhost", port) is expected
