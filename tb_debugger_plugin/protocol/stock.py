"""The two messages of TensorFlow's debugger service that TensorBoard has no classes for.

They are described at run time in a private pool. Generated code would tie the package to one range of
protobuf versions, and in the default pool their names would clash with TensorFlow's own.
"""

from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

SERVICE = "tensorflow.EventListener"

_DISABLED, _READ_WRITE = 1, 3

# A submessage is declared as bytes where TensorBoard's own class reads it: the encoding is the same.
_DESCRIPTOR = """
name: "stock.proto" syntax: "proto3"
message_type {
  name: "GateChange"
  field { name: "state" number: 1 type: TYPE_INT32 label: LABEL_OPTIONAL }
  field { name: "node_name" number: 2 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "output_slot" number: 3 type: TYPE_INT32 label: LABEL_OPTIONAL }
  field { name: "debug_op" number: 4 type: TYPE_STRING label: LABEL_OPTIONAL }
}
message_type {
  name: "EventReply"
  field { name: "changes" number: 1 type: TYPE_MESSAGE type_name: ".GateChange" label: LABEL_REPEATED }
}
message_type {
  name: "CallTraceback"
  field { name: "graph_traceback" number: 5 type: TYPE_BYTES label: LABEL_OPTIONAL }
  field { name: "graph_version" number: 6 type: TYPE_INT64 label: LABEL_OPTIONAL }
}
"""
_CLASSES = message_factory.GetMessages([text_format.Parse(_DESCRIPTOR, descriptor_pb2.FileDescriptorProto())])

EventReply: Any = _CLASSES["EventReply"]
CallTraceback: Any = _CLASSES["CallTraceback"]


def reply(opened: Iterable[tuple[str, int, str]] = (), closed: Iterable[tuple[str, int, str]] = ()) -> bytes:
    """Return the reply that opens and closes these gates. Each is a node, a slot and a debug op."""
    message = EventReply()
    for state, gates in ((_READ_WRITE, opened), (_DISABLED, closed)):
        for node, slot, debug_op in gates:
            if 0 <= slot < 1 << 31:
                message.changes.add(state=state, node_name=node, output_slot=slot, debug_op=debug_op)
    return bytes(message.SerializeToString())
