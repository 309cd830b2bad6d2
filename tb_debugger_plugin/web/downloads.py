"""Downloads of tensors and of Live's videos. A tensor is streamed, so its size does not matter."""

import csv
import io
import math
import re
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from werkzeug import Request, Response
from werkzeug.utils import send_file

from ..engine import inspection
from ..engine.debugger import Debugger
from ..engine.store import Sample
from ..tensors import limits
from ..tensors.dtypes import Array, computable, dtype_named, is_text
from ..tensors.queries import Shape


def tensor(debugger: Debugger, sample: Sample, slicing: str, kind: str) -> Response:
    if kind not in ("npy", "csv"):
        raise ValueError(f"format must be npy or csv, not {kind!r:.40}")
    head = inspection.ask(debugger, sample, slicing, Shape())
    kept = sample if sample.value is None else replace(sample)  # The store may drop the value meanwhile.
    chunks = inspection.chunks_of(debugger, kept, slicing, math.prod(head.shape))
    if kept is sample and sample.program in debugger.programs:
        with inspection.downloading(debugger, sample):
            chunks = iter(list(chunks)) if head.dtype == "string" else _spooled(chunks, dtype_named(head.dtype))
    if kind == "csv":
        body = _csv(chunks, head.shape[-1] if len(head.shape) > 1 else 1)
    elif head.dtype == "string":
        buffer = io.BytesIO()
        np.save(buffer, inspection.read(debugger, sample, slicing, limits.JSON_ELEMENTS).astype(bytes))
        body = iter([buffer.getvalue()])
    else:
        body = _npy(chunks, dtype_named(head.dtype), head.shape)
    response = Response(body, mimetype="text/csv" if kind == "csv" else "application/octet-stream")
    name = re.sub(r"[^\w.-]+", "_", sample.name.lstrip("=$"), flags=re.ASCII)[-150:]
    response.headers.set("Content-Disposition", "attachment", filename=f"{name}-step{sample.step}.{kind}")
    return response


def _spooled(chunks: Iterator[Array], dtype: np.dtype[np.generic]) -> Iterator[Array]:
    """Take all of a value out of the program at once, so that the program can go on however slow the browser is."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed with the iterator that reads it.
    try:
        sizes = [spool.write(chunk.tobytes()) for chunk in chunks]
    except OSError as error:
        raise ValueError(f"cannot hold the download in {tempfile.gettempdir()}: {error.strerror}") from None
    spool.seek(0)
    return (np.frombuffer(spool.read(size), dtype) for size in sizes)


def _npy(chunks: Iterator[Array], dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Iterator[bytes]:
    """Yield a .npy file. The format has no bfloat16 or float8, so those are widened, which is exact."""
    stored = dtype if dtype.isbuiltin == 1 else computable(np.empty(0, dtype)).dtype
    header = io.BytesIO()
    np.lib.format.write_array_header_2_0(header, {"descr": stored.str, "fortran_order": False, "shape": shape})
    yield header.getvalue()
    for chunk in chunks:
        yield chunk.astype(stored, copy=False).tobytes()


def _csv(chunks: Iterator[Array], columns: int) -> Iterator[bytes]:
    """Yield a CSV file, with one row per index of all but the last axis."""
    cells: list[str] = []
    for chunk in chunks:
        cells += map(_as_text, chunk) if is_text(chunk) else computable(chunk).astype(str).tolist()
        whole = len(cells) - len(cells) % columns
        text = io.StringIO()
        csv.writer(text).writerows(cells[start : start + columns] for start in range(0, whole, columns))
        del cells[:whole]
        yield text.getvalue().encode()


def _as_text(item: bytes) -> str:
    """Return a string's cell. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    text = item.decode(errors="backslashreplace")
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def video(request: Request, path: Path) -> Response:
    if not path.is_dir():
        return send_file(path.resolve(), request.environ, as_attachment=True)
    spool = tempfile.TemporaryFile()  # noqa: SIM115 - the response closes it.
    with zipfile.ZipFile(spool, "w") as archive:
        for frame in sorted(path.iterdir()):
            archive.write(frame, frame.name)
    spool.seek(0)
    return send_file(spool, request.environ, as_attachment=True, download_name=f"{path.name}.zip")
