"""A listener at the address `sys.argv[1]` that answers as a debugger does, and prints all that it is sent."""

import sys
from concurrent import futures

import grpc

from tb_debugger_plugin.protocol import handshake, native


def attach(chunks, context):
    print(context.invocation_metadata())
    context.send_initial_metadata(handshake.ServerSide("a guess", dict(context.invocation_metadata())).answer)
    for chunk in chunks:
        print("chunk", chunk)
    yield b""


methods = {native.METHOD: grpc.stream_stream_rpc_method_handler(attach)}
handler = grpc.method_handlers_generic_handler(native.SERVICE, methods)
server = grpc.server(futures.ThreadPoolExecutor(4), [handler])
server.add_insecure_port(sys.argv[1])
server.start()
print("listening")
server.wait_for_termination()
