"""A changed client, which calls both ports with no check of its own and prints how each call fared.

The arguments are TensorBoard's URL and the debugger's address.
"""

import json
import sys
import urllib.error
import urllib.request

import grpc

from tb_debugger_plugin.protocol import handshake, native
from tb_debugger_plugin.schema.messages import Hello, Launch

url, address = sys.argv[1:]
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
found = []
for route in ("tab/state", "tab/saved", "source_code", "ack", "numerics_alert_report"):
    try:
        found.append(bool(opener.open(f"{url}data/plugin/debugger/{route}?mode=paths").read()))
    except urllib.error.HTTPError as refusal:
        found.append(refusal.code)
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    for method, chunks in [
        (f"/{native.SERVICE}/{native.METHOD}", native.chunks(Hello("id", Launch("by hand")))),
        ("/tensorflow.EventListener/SendEvents", [b"\xff"]),
        ("/tensorflow.EventListener/SendSourceFiles", [b""]),
    ]:
        call = channel.stream_stream(method)(iter(chunks), metadata=handshake.ProgramSide(None).opening)
        try:
            found.append(next(call) is not None)
        except grpc.RpcError:
            found.append(call.code().name)
print(json.dumps(found))
