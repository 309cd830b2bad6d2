"""The stock client's events, made by hand, for what a real TensorFlow cannot be made to send."""

import json

from tensorboard.compat.proto import event_pb2


def run_start(index=0, path=""):
    metadata = {"output_names": ["x:0"], "session_run_index": index, "grpc_path": path}
    return event_pb2.Event(log_message=event_pb2.LogMessage(message=json.dumps(metadata))).SerializeToString()


def value_chunks(name, array, count=1):
    data, chunks = array.astype("float32").tobytes(), []
    for index in range(count):
        event = event_pb2.Event(wall_time=1)
        value = event.summary.value.add(node_name=f"{name}:0:DebugIdentity")
        value.metadata.plugin_data.content = json.dumps(
            {"device": "cpu", "numChunks": count, "chunkIndex": index}
        ).encode()
        value.tensor.dtype = 1
        for size in array.shape:
            value.tensor.tensor_shape.dim.add(size=size)
        value.tensor.tensor_content = data[len(data) * index // count : len(data) * (index + 1) // count]
        chunks.append(event.SerializeToString())
    return chunks
