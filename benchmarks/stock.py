"""The stock client against this server, over one that does nothing but reply."""

import statistics
import sys
from concurrent import futures

import grpc
from tensorboard.compat.proto import event_pb2, graph_pb2
from turns import Process, Worker, take_turns, tensorboard

from tb_debugger_plugin.protocol import stock
from tb_debugger_plugin.schema.watch_keys import parse_watch_key


def serve_replies(opens_gates):
    """With `opens_gates`, every tensor is sent to it, as when continuing until NaN."""

    def events(messages, _):
        for data in messages:
            event, gates = event_pb2.Event.FromString(data), []
            if opens_gates and event.graph_def:
                nodes = graph_pb2.GraphDef.FromString(event.graph_def.split(b"|", 3)[3]).node
                watched = [node.attr["tensor_name"].s.decode() for node in nodes if node.op == "DebugIdentity"]
                gates = [parse_watch_key(f"{name}:DebugIdentity") for name in watched]
            yield stock.reply(gates) if gates else b""

    handler = grpc.method_handlers_generic_handler(
        stock.SERVICE, {"SendEvents": grpc.stream_stream_rpc_method_handler(events)}
    )
    server = grpc.server(futures.ThreadPoolExecutor(4), [handler], options=[("grpc.max_receive_message_length", -1)])
    print("port", server.add_insecure_port("localhost:0"), flush=True)
    server.start()
    server.wait_for_termination()


def compare(title, command):
    null = Process([sys.executable, __file__, "until_nonfinite" if command == "until_nonfinite" else "idle"])
    with tensorboard() as board:
        addresses = {"null": f"localhost:{null.wait_for('port').split()[1]}", "ours": board.address}
        workers = {name: Worker(board.logdir, "session", "mlp", name, address) for name, address in addresses.items()}
        board.next_stop()
        board.command(command)
        for worker in workers.values():
            worker.read()
        times = take_turns(workers, rounds=21, seconds=0.3)
        for process in (null, *(worker.process for worker in workers.values())):
            process.kill()
    ratio = statistics.median(ours / null for ours, null in zip(times["ours"], times["null"], strict=True))
    print(f"stock client, {title}: {ratio:.2f}  (bare server {statistics.median(times['null']) * 1000:.1f} ms a step)")


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_replies(sys.argv[1] == "until_nonfinite")
    compare("nothing watched", "continue")
    compare("until NaN over every tensor", "until_nonfinite")
