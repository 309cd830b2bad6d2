"""Downloads of tensors and of Live's videos. A tensor is streamed, so its size does not matter."""

import csv
import io
import math
import re
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from werkzeug import Request, Response
from werkzeug.utils import send_file

from ..engine import inspection
from ..engine.debugger import Debugger
from ..engine.store import Sample
from ..schema.moment import Moment
from ..tensors import limits
from ..tensors.dtypes import Array, computable, dtype_named, is_text
from ..tensors.names import COMPUTED
from ..tensors.queries import Shape
from ..tensors.slicing import normalize


def tensor(debugger: Debugger, samples: Sequence[Sample], slicing: str, kind: str) -> Response:
    """Serve one value, or several of one tensor: as the arrays of a .npz file, or with a column that names each."""
    if kind not in ("npy", "csv"):
        raise ValueError(f"format must be npy or csv, not {kind!r:.40}")
    if not samples:
        raise ValueError("no value is named")
    labels, name = _labels(debugger, samples), _name(debugger, samples[0], slicing)
    if len(samples) == 1:
        body, name = _file(debugger, samples[0], slicing, kind), f"{name}-{labels[0]}.{kind}"
    else:
        body = _history(debugger, dict(zip(labels, samples, strict=True)), slicing, kind)
        name = f"{name}-{labels[0]}-to-{labels[-1]}.{kind.replace('npy', 'npz')}"
    response = Response(body, mimetype="text/csv" if kind == "csv" else "application/octet-stream")
    response.headers.set("Content-Disposition", "attachment", filename=name)
    return response


def _name(debugger: Debugger, sample: Sample, slicing: str) -> str:
    """Name the tensor, its slice and its rank. An expression or a long name is told from others by a checksum."""
    part = normalize(slicing).replace(" ", "").replace(":", "..")
    part = part if not part or part.startswith("[") else f"[{part}]"
    text = sample.name.lstrip("=$") + part
    name = re.sub(r"[^\w.,@\[\]-]+", "_", text, flags=re.ASCII)
    if len(name) > 120 or (name != text and sample.name.startswith(COMPUTED)):
        name = f"{name[-120:]}-{zlib.crc32(text.encode(errors='replace')):08x}"
    program = inspection.program_of(debugger, sample)
    return name if program is None or program.rank is None else f"{name}-rank{program.rank}"


def _labels(debugger: Debugger, samples: Sequence[Sample]) -> list[str]:
    """Name each value's moment. A later value of the same moment, as a weight has after its update, has a number."""
    with debugger.lock:
        program = inspection.program_of(debugger, samples[0])
        history = debugger.store_of(program).history(program.id, samples[0].name) if program else []
    labels, counts = {}, Counter[Moment]()
    for each in sorted({*history, *samples}, key=lambda each: each.id):
        counts[each.moment] += 1
        label = each.moment.label().replace("evaluation batch", "eval").replace(", ", "-").replace(" ", "")
        labels[each] = label if counts[each.moment] == 1 else f"{label}-value{counts[each.moment]}"
    return [labels[each] for each in samples]


def _history(debugger: Debugger, samples: dict[str, Sample], slicing: str, kind: str) -> Iterator[bytes]:
    """Leave out the values that lack the slice, as History does."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed with the iterator that reads it.
    with _holding(), zipfile.ZipFile(spool, "w") if kind == "npy" else nullcontext() as archive:
        for label, sample in samples.items():
            with suppress(IndexError):
                body = _file(debugger, sample, slicing, kind, label)
                with archive.open(f"{label}.npy", "w", force_zip64=True) if archive else nullcontext(spool) as file:
                    file.writelines(body)
    spool.seek(0)
    return iter(lambda: spool.read(limits.MIB), b"")


@contextmanager
def _holding() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot hold the download in {tempfile.gettempdir()}: {error.strerror}") from None


def _file(debugger: Debugger, sample: Sample, slicing: str, kind: str, *label: str) -> Iterator[bytes]:
    head = inspection.ask(debugger, sample, slicing, Shape())
    kept = sample if sample.value is None else replace(sample)  # The store may drop the value meanwhile.
    chunks = inspection.chunks_of(debugger, kept, slicing, math.prod(head.shape))
    if kept is sample and sample.program in debugger.programs:
        with inspection.downloading(debugger, sample):
            chunks = iter(list(chunks)) if head.dtype == "string" else _spooled(chunks, dtype_named(head.dtype))
    if kind == "csv":
        return _csv(chunks, head.shape[-1] if len(head.shape) > 1 else 1, label)
    if head.dtype == "string":
        buffer = io.BytesIO()
        np.save(buffer, inspection.read(debugger, sample, slicing, limits.JSON_ELEMENTS).astype(bytes))
        return iter([buffer.getvalue()])
    return _npy(chunks, dtype_named(head.dtype), head.shape)


def _spooled(chunks: Iterator[Array], dtype: np.dtype[np.generic]) -> Iterator[Array]:
    """Take all of a value out of the program at once, so that the program can go on however slow the browser is."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed with the iterator that reads it.
    with _holding():
        sizes = [spool.write(chunk.tobytes()) for chunk in chunks]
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


def _csv(chunks: Iterator[Array], columns: int, label: Sequence[str]) -> Iterator[bytes]:
    """Yield a CSV file, with one row per index of all but the last axis, after the label."""
    cells: list[str] = []
    for chunk in chunks:
        cells += map(_as_text, chunk) if is_text(chunk) else computable(chunk).astype(str).tolist()
        whole = len(cells) - len(cells) % columns
        text = io.StringIO()
        csv.writer(text).writerows([*label, *cells[start : start + columns]] for start in range(0, whole, columns))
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
