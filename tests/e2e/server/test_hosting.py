"""Flags, ports, and who may call the routes."""

import os
import socket
import sys

import grpc
import pytest
from support import stock_wire
from support.harness import PROGRAMS, ROOT, Refused, free_port

ATTACH = "import sys, tb_debugger_plugin as tbdbg\ntbdbg.attach(sys.argv[1]).detach()"


def status_of(board, route="ack", **headers):
    try:
        board.request(route, headers={name.replace("_", "-"): value for name, value in headers.items()})
    except Refused as refusal:
        return refusal.status
    return 200


def test_the_real_command_needs_no_logdir_and_listens_on_loopback_only(start_tensorboard, script, tmp_path):
    script("raise ImportError", name="tensorflow.py")  # It takes seconds. Jupyter's launcher starts beside it, below.
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    board = start_tensorboard(logdir=None, stock_command=True, env=env)
    assert board.get("debugger_grpc_host_port") == {"host": "localhost", "port": board.debugger_port}
    with socket.socket() as other_address:
        other_address.bind(("127.0.0.2", board.debugger_port))  # This would fail beside a wildcard listener.
    with pytest.raises(Refused, match="no program"):
        board.post("record", settings={"tensors": ["loss"]})


def test_without_the_flag_the_routes_say_so(start_tensorboard):
    board = start_tensorboard(debugger_port=None)
    assert board.get("debugger_grpc_host_port") == {"host": None, "port": -1}
    assert board.get("numerics_alert_report") == []
    assert "--debugger_port" in board.state()["snippets"][0]["code"]


def test_a_busy_port_stops_tensorboard_and_is_named(board, start_tensorboard):
    second = start_tensorboard(debugger_port=board.debugger_port, wait=False).process
    second.finish(1)
    assert f"port {board.debugger_port} of localhost: Address already in use" in second.stderr


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--debugger_data_server_grpc_port=1", "exclude each other"),
        ("--debugger_memory_mb=0", "1 or more"),
        ("--debugger_host=0.0.0.0", "needs a token"),
        ("--debugger_token_file=absent", "cannot read the debugger's token"),
    ],
)
def test_bad_flags_stop_tensorboard_with_the_reason(start_tensorboard, flag, reason):
    process = start_tensorboard(flag, wait=False).process
    process.finish(1)
    assert reason in process.stderr


@pytest.mark.parametrize("allowed", [False, True])
def test_a_token_keeps_out_programs_without_it(start_tensorboard, python, tmp_path, allowed):
    (tmp_path / "token").write_text("sesame\n")
    board = start_tensorboard(
        f"--debugger_token_file={tmp_path / 'token'}", *["--debugger_allow_stock_client"] * allowed
    )
    refused = python("-c", ATTACH, board.address, env={"TB_DEBUGGER_TOKEN": "wrong"})
    refused.finish(1)
    assert "set TB_DEBUGGER_TOKEN" in refused.stderr
    assert board.state()["programs"] == []
    python("-c", ATTACH, board.address, env={"TB_DEBUGGER_TOKEN": "sesame"}).finish()
    python("-c", ATTACH, board.address, env={"TB_DEBUGGER_TOKEN_FILE": "token"}).finish()
    board.get("ack")
    with grpc.insecure_channel(board.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/tensorflow.EventListener/SendEvents")(iter([stock_wire.run_start()]))
        if allowed:
            assert list(call) == [b""]
        else:
            assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_token_file_with_a_byte_order_mark_works_on_both_sides(start_tensorboard, python, tmp_path):
    (tmp_path / "token").write_text("sesame\r\n", encoding="utf-8-sig")
    board = start_tensorboard(f"--debugger_token_file={tmp_path / 'token'}")
    python("-c", ATTACH, board.address, env={"TB_DEBUGGER_TOKEN": "sesame"}).finish()
    python("-c", ATTACH, board.address, env={"TB_DEBUGGER_TOKEN_FILE": "token"}).finish()


def test_debugger_host_opens_the_port_on_every_address_to_those_with_the_token(start_tensorboard, python, tmp_path):
    (tmp_path / "token").write_text("sesame")
    board = start_tensorboard("--debugger_host=0.0.0.0", f"--debugger_token_file={tmp_path / 'token'}")
    address = f"127.0.0.2:{board.address.rpartition(':')[2]}"  # Where the default port does not listen.
    refused = python("-c", ATTACH, address)
    refused.finish(1)
    assert "set TB_DEBUGGER_TOKEN" in refused.stderr
    python("-c", ATTACH, address, env={"TB_DEBUGGER_TOKEN": "sesame"}).finish()


def test_other_sites_and_foreign_hosts_are_refused_and_proxies_can_be_allowed(start_tensorboard):
    board = start_tensorboard("--debugger_allowed_hosts=proxy.example,.lab.example")
    own = f"http://localhost:{board.port}"
    for route in ("ack", "tab/state", "numerics_alert_report"):
        assert status_of(board, route, Sec_Fetch_Site="cross-site") == 403
        assert status_of(board, route, Host="rebound.example", Sec_Fetch_Site="same-origin") == 403
    assert status_of(board, Sec_Fetch_Site="same-site") == 403
    assert status_of(board, Origin="http://localhost:1") == status_of(board, Origin="null") == 403
    assert status_of(board, Referer="https://other.example/page") == 403
    assert status_of(board, Host="evil-lab.example") == 403
    assert status_of(board) == status_of(board, Origin=own) == status_of(board, Referer=f"{own}/x") == 200
    assert status_of(board, Host="proxy.example", Origin="https://proxy.example") == 200
    assert status_of(board, Host="a.lab.example:8888", Sec_Fetch_Site="same-origin") == 200
    assert status_of(board, Origin="https://hub.example", X_Forwarded_Host="hub.example") == 200
    assert status_of(board, Host="[::1]:9000") == 200


def test_behind_an_unknown_proxy_the_scripts_are_served_and_the_data_is_not(board):
    for headers in ({"Host": "hub.example"}, {"Origin": "http://hub.example"}):
        assert status_of(board, "index.js", **headers) == status_of(board, "matcher.js", **headers) == 200
        with pytest.raises(Refused, match=r"403.*--debugger_allowed_hosts hub\.example"):
            board.request("tab/state", headers=headers)


def test_a_bad_parameter_gets_a_400_with_the_reason(board):
    gate = {"mode": "set_state", "node_name": "a", "debug_op": "DebugIdentity", "state": "break"}
    for route, query, reason in [
        ("comm", {}, "pos is missing"),
        ("comm", {"pos": "one"}, "whole number"),
        ("comm", {"pos": 0}, "counts from 1"),
        ("ack", {"program": "nobody"}, "no program is called"),
        ("gated_grpc", {"mode": "x"}, "Unrecognized mode for the gated_grpc route: x"),
        ("gated_grpc", {**gate, "output_slot": "x"}, "whole number"),
        ("gated_grpc", {"mode": "retrieve_all", "run_key": "[1]"}, "three strings"),
        ("tensor_data", {"watch_key": "a"}, "node:slot"),
        ("source_code", {"mode": "op_traceback", "op_name": "a"}, "no traceback"),
        ("tab/command", {}, "takes a POST"),
    ]:
        with pytest.raises(Refused, match=f"400.*{reason}"):
            board.get(route, **query)
    with pytest.raises(Refused, match=r"400.*\$\.action"):
        board.post("command", action="jump")
    board.get("gated_grpc", **gate, output_slot=-1)
    assert board.get("gated_grpc", mode="breakpoints") == [["a", -1, "DebugIdentity"]]


def test_a_waiting_program_says_where_the_tab_is_even_if_tensorboard_picked_its_own_port(start_tensorboard, python):
    board = start_tensorboard("--port=0", wait=False)
    url = board.process.wait_for("CTRL+C").split()[3]
    program = python("-c", ATTACH, board.address)
    program.finish()
    assert f"{url}#debugger" in program.stderr


def test_jupyters_launcher_starts_it(python, tmp_path):
    port = free_port()
    env = {"TENSORBOARD_BINARY": sys.executable.rpartition("/")[0] + "/tensorboard", "TMPDIR": str(tmp_path)}
    assert python(PROGRAMS / "plain" / "jupyter_launcher.py", port, env=env).result() == port


def test_neither_the_package_nor_the_plugin_imports_a_framework(python):
    source = (
        "import sys; from tb_debugger_plugin import *\n"
        "import tb_debugger_plugin.plugin, tb_debugger_plugin.hosting.wiring, tb_debugger_plugin.web.tab\n"
        "print(len({'tensorflow', 'torch', 'keras', 'ml_dtypes'} & set(sys.modules)))"
    )
    assert python("-c", source).result() == 0


def test_the_entry_point_leaves_the_engine_unloaded(python):
    source = "import sys, tb_debugger_plugin.plugin\nprint(int('tb_debugger_plugin.engine' in sys.modules))"
    assert python("-c", source).result() == 0
