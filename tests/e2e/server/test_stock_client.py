"""TensorFlow's own client against a real TensorBoard."""

import base64
import io
import json
import signal
import urllib.parse

import numpy as np
import pytest
from PIL import Image
from support.harness import Refused, eventually, free_port

from tb_debugger_plugin.tensors.packing import Packed, unpack

START = """
import json, sys
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug
tf.disable_v2_behavior()
address = sys.argv[1]
plain = tf.ConfigProto()
plain.graph_options.rewrite_options.disable_meta_optimizer = True
plain.graph_options.optimizer_options.opt_level = -1
wrap = lambda session=None, **options: tf_debug.TensorBoardDebugWrapperSession(
    session or tf.Session(config=plain), address, **options)
"""
COUNTDOWN = """
level = tf.placeholder(tf.float32, [], name="level")
ramp = tf.multiply(level, tf.constant([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), name="ramp")
logs = tf.log(ramp, name="logs")  # logs
total = tf.Variable(0.0, name="total")
add = tf.assign_add(total, tf.reduce_sum(logs), name="add")
inner = tf.Session(config=plain)
inner.run(total.initializer)
session = wrap(inner)
print(json.dumps([float(session.run(add, {level: each})) for each in (5, 4, 3, 2, 1, 0)]))
"""
FOREVER = """
x = tf.placeholder(tf.float32, [2, 3], name="x")
y = tf.nn.relu(x, name="y")
session = wrap(send_traceback_and_source_code=False)
for step in range(10**9):
    session.run(y, {x: np.arange(6).reshape(2, 3) + step})
    print("ran", step)
"""
RAMP = np.arange(1, 7).reshape(2, 3)


@pytest.fixture
def stock(warm, script, board):
    return lambda *pieces, address=board.address: warm("tensorflow", script(START, *pieces), address)


def test_run_control_and_a_conditional_stop_before_any_op_consumes_the_tensor(board, stock):
    program = stock(COUNTDOWN)
    assert board.next_stop()["step"] == 0
    board.break_at("ramp")
    board.break_at("total", action="watch")
    assert board.go()["tensor"] == "ramp"
    np.testing.assert_array_equal(board.value("ramp"), RAMP * 5)
    with pytest.raises(Refused, match="stock client"):
        board.assign("ramp", "", "0")
    assert board.go("continue")["step"] == 1
    assert board.watch("(prev(ramp) - ramp).max()") == "6"
    assert board.go("steps", steps=2)["step"] == 3
    assert board.go("to_tensor", tensors=["logs"])["tensor"] == "logs"
    stop = board.go("until", tensors=["ramp"], condition={"measure": "max", "above": False, "threshold": 7})
    assert (stop["step"], stop["text"]) == (4, "ramp: max 6 is below 7")
    stop = board.go("until_nonfinite")
    assert (stop["step"], stop["tensor"]) == (5, "logs")
    assert board.source_line(stop["stack"]).endswith("# logs")
    assert not board.value("ramp").any() and board.history("add") == []
    assert board.state()["program"]["run_keys"][0]["count"] == 6
    with pytest.raises(Refused) as stale:
        board.post("command", action="step", stop=stop["id"] - 1)
    assert stale.value.status == 409
    board.command("detach")
    assert program.result()[-1] == -np.inf


def test_a_conditional_breakpoint_and_a_log_point_work(board, stock):
    stock(COUNTDOWN)
    board.next_stop()
    board.break_at("", condition="ramp[0, 0] < 4", from_hit=2)
    board.break_at("logs", action="log", message="exp(logs).min()")
    assert board.go("continue")["step"] == 3
    assert [round(float(line["text"].split()[-1])) for line in board.get("tab/log")["lines"]] == [5, 4, 3]


def test_the_classic_routes_give_images_pills_and_reasons(board, stock):
    for _ in range(11):
        board.get("ack")
    board.get("gated_grpc", mode="set_state", node_name="logs", output_slot=0, debug_op="DebugIdentity", state="break")
    stock(COUNTDOWN)
    assert board.get("comm", pos=12)["data"]["node_name"] == "logs"

    def data(**query):
        return board.get("tensor_data", watch_key="logs:0:DebugIdentity", **query)["tensor_data"]

    assert data(slicing="[0]") == [["-Infinity"] * 3]
    assert data(mapping="health-pill") == [[1, 6, 0, 6, 0, 0, 0, 0, "Infinity", "-Infinity", "NaN", "NaN", 1, 2, 2, 3]]
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(data(time_indices="[-2:]", mapping="image/png")))))
    assert [image[0, 0].tolist(), image[1, 2].tolist(), image[3, 0].tolist()] == [[0] * 3, [255] * 3, [255, 165, 0]]
    sample = board.history("logs")[-2]["id"]
    saved = np.load(io.BytesIO(board.request("tab/download", sample=sample, format="npy", slicing="::-1")))
    np.testing.assert_allclose(saved, np.log(RAMP)[::-1], rtol=1e-6)
    text = board.request("tab/download", sample=sample, format="csv").decode()
    np.testing.assert_array_equal(np.loadtxt(text.splitlines(), "float32", delimiter=","), saved[::-1])
    for query, kind in [
        ({"time_indices": "9"}, "IndexError"),
        ({"slicing": "x"}, "ValueError"),
        ({"mapping": "x"}, "ValueError"),
    ]:
        with pytest.raises(Refused) as refusal:
            data(**query)
        error = json.loads(refusal.value.body)["error"]
        assert (refusal.value.status, error["type"]) == (400, kind) and error["message"]
    with pytest.raises(Refused, match="sent no file"):
        board.get("source_code", mode="content", file_path=__file__)


def test_every_dtype_is_decoded(board, stock):
    numeric = "float16 bfloat16 float64 int8 uint16 uint64 bool complex64 complex128 float8_e4m3fn float8_e5m2".split()  # noqa: SIM905
    source = f"""
    from tensorflow.python.framework import dtypes
    names = {numeric}
    fetches = [tf.constant(np.array([1, 0]).astype(dtypes.as_dtype(n).as_numpy_dtype), name=n) for n in names]
    fetches += [tf.constant([(1,), (0,)], kind, [2], kind.name) for kind in (tf.qint8, tf.quint8, tf.qint32)]
    fetches += [tf.constant([b"a\\0", b""], name="text"), tf.zeros([0, 3], name="empty")]
    fetches += [tf.is_variable_initialized(tf.Variable([1.0], name="unset"))]
    fetches += [tf.Variable(1.0, name="handle", use_resource=True).initializer]
    fetches += [tf.range(2_500_000, dtype=tf.float32, name=name)[-1] for name in ("wide", "wider")]
    session = wrap()
    session.run(fetches), session.run(fetches[0])
    """
    stock(source)
    board.next_stop()
    board.break_at(
        *numeric, "qint8", "quint8", "qint32", "text", "empty", "unset", "handle", "wide", "wider", action="watch"
    )
    board.go()
    for name in (*numeric, "qint8", "quint8", "qint32"):
        assert (board.history(name)[0]["dtype"], board.value(name).tolist()) == (name, [1, 0])
    assert board.value("text").tolist() == [b"a\0", b""] and board.value("empty").shape == (0, 3)
    assert [board.history(name)[0]["dtype"] for name in ("unset", "handle")] == [
        "Uninitialized",
        "Unsupported (resource)",
    ]
    assert board.value("wide", "-1") == board.value("wider", "-1") == 2_499_999


def test_parallel_breakpoints_take_one_reply_each_and_can_be_disabled_mid_run(board, stock):
    source = """
    x = tf.placeholder(tf.float32, [200, 200])
    branches = [tf.matmul(x, x + n, name=f"branch{n}") for n in range(6)]
    plain.inter_op_parallelism_threads = 6
    session = wrap()
    print(json.dumps([float(session.run(branches, {x: np.eye(200)})[5][0, 0]) for _ in range(20)]))
    """
    program, names = stock(source), [f"branch{n}" for n in range(6)]
    board.next_stop()
    for step in range(0, 18, 3):
        board.break_at(*names)
        assert sorted(board.go()["tensor"] for _ in names) == names
        assert board.go()["step"] == step + 1
        assert board.go()["tensor"] in names
        board.clear_breakpoints()
        assert board.go()["step"] == step + 2
        assert board.go()["step"] == step + 3
    board.command("continue")
    assert program.result() == [6] * 20


def test_breakpoints_outlive_a_killed_program_and_reach_its_successor(board, stock):
    first = stock(COUNTDOWN)
    board.next_stop()
    board.break_at("logs")
    board.go("steps", steps=2)
    board.go()
    first.kill()
    assert board.wait_for_status("lost")["stop"] is None
    stock(COUNTDOWN)
    assert board.next_stop()["step"] == 0
    assert board.go("continue")["tensor"] == "logs"
    assert [each["status"] for each in board.state()["programs"]] == ["lost", "paused"]


def test_a_second_process_after_a_finished_one_pauses_again_with_the_breakpoints(board, stock):
    first = stock(COUNTDOWN)
    board.next_stop()
    board.break_at("logs")
    board.command("steps", steps=100)
    first.finish()
    board.wait_for_status("between_runs")
    stock(COUNTDOWN)
    assert board.next_stop()["step"] == 0
    assert board.go("continue")["tensor"] == "logs"


def test_a_restarted_server_answers_gates_that_it_never_opened(board, stock, start_tensorboard):
    source = FOREVER.replace('    print("ran", step)', '    print("ran", step), input()')
    program = stock(source)
    board.next_stop()
    board.break_at("y")
    board.go()
    board.command("continue")
    program.wait_for("ran 0")
    board.process.kill()
    again = start_tensorboard(debugger_port=board.debugger_port)
    program.tell()
    again.next_stop()
    assert "Restart the program" in again.state()["program"]["notices"][0]
    again.command("continue")
    program.wait_for("ran 1")
    program.tell()
    program.wait_for("ran 2")


def test_address_suffixes_tell_programs_apart_and_the_tab_says_what_they_cost(board, stock):
    stock(FOREVER, address=f"{board.address}/left")
    board.next_stop()
    stock(FOREVER, address=f"{board.address}/right")
    board.wait(lambda state: [each["status"] for each in state["programs"]] == ["paused"] * 2)
    board.program = board.state()["programs"][0]["id"]
    assert board.go("steps", steps=3)["step"] == 3
    assert board.state()["programs"][1]["step"] == 0
    assert "Remove the suffix" in board.state()["program"]["notices"][0]


def test_live_shows_a_batch_element_and_never_pauses(board, stock):
    stock(FOREVER)
    board.next_stop()
    board.command("continue")
    frame = board.live_frame(["y"], batch_element=1)["frame"]
    assert unpack(Packed(**frame["sections"][0]["picture"])).ravel().tolist() == [frame["step"] + n for n in (3, 4, 5)]
    assert board.state()["program"]["stop"] is None


def test_the_hook_and_in_graph_workers_stop_at_breakpoints(board, stock, warm, script):
    cluster = {"worker": [f"localhost:{free_port()}", f"localhost:{free_port()}"]}
    for index in (0, 1):
        warm("tensorflow", script(START, f"tf.train.Server({cluster}, 'worker', {index}).join()"), "")
    source = f"""
    with tf.device("/job:worker/task:1"):
        counter = tf.Variable(0.0, name="counter")
        far = tf.assign_add(counter, 1.0, name="far")
    with tf.device("/job:worker/task:0"):
        near = tf.multiply(far, 10.0, name="near")
    creator = tf.train.ChiefSessionCreator(master="grpc://{cluster["worker"][0]}", config=plain)
    with tf.train.MonitoredSession(creator, [tf_debug.TensorBoardDebugHook(address)]) as session:
        print(json.dumps([float(session.run(near)) for _ in range(4)]))
    """
    program = stock(source)
    board.next_stop()
    board.break_at("near")
    assert board.go("continue")["tensor"] == "near"
    board.break_at("far")
    stops = [board.go("continue")["tensor"] for _ in range(4)]
    assert stops[-2:] == ["far", "near"] or stops[-3:-1] == ["far", "near"]
    assert {row["device"].split("/")[3] for row in board.tensors().values()} == {"task:0", "task:1"}
    board.command("detach")
    assert program.result() == [10, 20, 30, 40]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_tensorboard_exits_on_a_signal_while_a_program_is_paused(board, stock, number):
    stock(COUNTDOWN)
    board.next_stop()
    board.break_at("ramp")
    board.go()
    board.process.popen.send_signal(number)
    assert board.process.popen.wait(20) in (0, -number)


def test_a_tensor_larger_than_the_memory_budget_can_still_be_read_while_paused(start_tensorboard, stock):
    board = start_tensorboard("--debugger_memory_mb=1")
    stock("wrap().run(tf.range(1_000_000, name='wide'))", address=board.address)
    board.next_stop()
    board.go("to_tensor", tensors=["wide"])
    assert board.value("wide", "-1") == 999_999
    assert board.state()["memory_used"] < 1 << 20


def test_a_graph_that_grows_at_every_run_is_a_finding(board, stock):
    program = stock("session = wrap()\nfor step in range(7):\n    session.run(tf.constant(step) + 1)  # grows")
    board.next_stop()
    board.command("continue")
    program.finish()
    (finding,) = board.get("tab/health")["findings"]
    assert board.source_line([finding["line"]]).endswith("# grows")


def test_the_summary_port_serves_health_pills_and_alerts_and_never_pauses(start_tensorboard, stock):
    port = free_port()
    board = start_tensorboard(f"--debugger_data_server_grpc_port={port}", debugger_port=None)
    options = 'tf_debug.WatchOptions(debug_ops=["DebugNumericSummary"])'
    wrapper = f"tf_debug.GrpcDebugWrapperSession(inner, address, lambda *_: {options})"
    stock(COUNTDOWN.replace("wrap(inner)", wrapper), address=f"localhost:{port}").finish()

    def pills(**fields):
        form = urllib.parse.urlencode({"node_names": '["ramp", "absent"]', "run": ".", **fields}).encode()
        return json.loads(board.request("health_pills", form))

    assert eventually(pills).keys() == {"ramp"}
    (pill,) = pills(step=4)["ramp"]
    assert pill["value"] == pytest.approx([1, 6, 0, 0, 0, 0, 6, 0, 1, 6, 3.5, RAMP.var(), 1, 2, 2, 3])
    assert (pill["dtype"], pill["shape"], pill["output_slot"]) == ("float32", [2, 3], 0)
    first = board.get("numerics_alert_report")[0]
    assert (first["tensor_name"], first["neg_inf_event_count"], first["nan_event_count"]) == ("logs:0", 1, 0)
    assert board.get("debugger_grpc_host_port") == {"host": None, "port": -1}
