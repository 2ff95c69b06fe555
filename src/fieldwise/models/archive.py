"""Nested arrays and plain values in one checksummed safetensors file. docs/reference/model-file.md has the format."""

import json
import os
import re
import zlib
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from fieldwise._version import __version__
from fieldwise.errors import FieldwiseError
from fieldwise.files import replacing
from fieldwise.limits import require_memory

FORMAT_VERSION = 2
_KEY = "fieldwise"
_TENSOR = "$tensor"
_BLANK = "0" * 32
# The start of the metadata as it stands in the file: JSON inside a JSON string.
_CHECKSUM = re.compile(rb'"fieldwise":"\{\\"checksum\\": \\"([0-9a-f]{32})')
_HEAD_LENGTH = 256
_DTYPES = {"BOOL": "?"} | {f"{kind.upper()}{8 * n}": f"<{kind}{n}" for kind in "fiu" for n in (1, 2, 4, 8)}
_FEWEST_BYTES_TO_DEFLATE = 256  # Fewer would not pay for their entry in the metadata.


def _split(value: Any, tensors: dict[str, np.ndarray], place: str, deflates: bool) -> Any:
    if isinstance(value, np.ndarray):
        tensors[name := f"{len(tensors)}{place}"] = np.require(value, requirements="C")
        if not deflates or value.nbytes < _FEWEST_BYTES_TO_DEFLATE:
            return {_TENSOR: name}
        tensors[name] = np.frombuffer(zlib.compress(tensors[name].data), np.uint8)
        return {_TENSOR: name, "deflated": value.dtype.str, "shape": value.shape}
    if isinstance(value, dict):
        return {key: _split(item, tensors, f".{key}", deflates) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_split(item, tensors, place, deflates) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _joined(tensors: dict[str, np.ndarray], item: dict[str, Any]) -> Any:
    """Gives the array that an object of the metadata stands for, or else the object."""
    if not isinstance(item.get(_TENSOR), str):
        return item
    if "deflated" not in item:
        return tensors[item[_TENSOR]]
    dtype = np.dtype(item["deflated"])
    require_memory(n_bytes := prod(item["shape"]) * dtype.itemsize, "An array of the model", "Use a larger machine.")
    inflated = zlib.decompressobj().decompress(tensors[item[_TENSOR]].data, max(n_bytes, 1))
    return np.frombuffer(inflated, dtype).reshape(item["shape"]).copy()


def _checksum(file: BinaryIO) -> tuple[int, bytes, bytes] | None:
    """Where the checksum stands, what it says, and that of the file with zeros in its place."""
    head = file.read(_HEAD_LENGTH)
    if not (found := _CHECKSUM.search(head)):
        return None
    digest = xxhash.xxh3_128(head[: found.start(1)] + _BLANK.encode() + head[found.end(1) :])
    while chunk := file.read(2**20):
        digest.update(chunk)
    return found.start(1), found[1], digest.hexdigest().encode()


def stated_checksum(path: Path) -> bytes | None:
    """Give the checksum that a file states, which tells its content from any other; None if it is no such file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        found = _CHECKSUM.search(file.read(_HEAD_LENGTH))
    return found[1] if found else None


def holds(path: Path, content: str) -> bool:
    """Tell from its first bytes whether a file was written with that `content`."""
    if stated_checksum(path) is None:
        return False
    with path.open("rb") as file:
        return rb"\"%s\": {" % content.encode() in file.read(_HEAD_LENGTH)


def write(path: str | os.PathLike[str], content: str, state: dict[str, Any], deflates: bool = False) -> None:
    """`content` says what the file holds: "model" or "checkpoint"."""
    tensors: dict[str, np.ndarray] = {}
    header = {"checksum": _BLANK, "format_version": FORMAT_VERSION, "written_by": __version__}
    metadata = json.dumps(header | {content: _split(state, tensors, "", deflates)})
    try:
        with replacing(path) as unfinished:
            safetensors.numpy.save_file(tensors, unfinished, {_KEY: metadata})
            with unfinished.open("r+b") as file:
                checksum = _checksum(file)
                assert checksum is not None
                file.seek(checksum[0])
                file.write(checksum[2])
    except (OSError, safetensors.SafetensorError) as error:
        raise FieldwiseError(f"Cannot write {path}: {error}. Any file that was there is unchanged.") from None


def read(path: str | os.PathLike[str], content: str) -> dict[str, Any]:
    path = Path(path).expanduser()
    try:
        return _read(path, content)
    except FieldwiseError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise FieldwiseError(f"{path} is not laid out as a fieldwise file ({error!r}). Save it again.") from None


def _metadata_and_tensors(file: BinaryIO) -> tuple[str, dict[str, np.ndarray]]:
    """The library's reader would open the path again, which may by then be another file, and takes thrice as long."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    entries = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))
    metadata, start, tensors = entries.pop("__metadata__")[_KEY], file.tell(), {}
    for name, entry in entries.items():
        dtype, (begin, end) = np.dtype(_DTYPES[entry["dtype"]]), entry["data_offsets"]
        if not 0 <= begin <= end <= size - start or end - begin != prod(entry["shape"]) * dtype.itemsize:
            raise ValueError(f"the tensor {name} does not fit its place")
        file.seek(start + begin)
        tensors[name] = np.fromfile(file, dtype, prod(entry["shape"])).reshape(entry["shape"])
    return metadata, tensors


def _read(path: Path, content: str) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = _checksum(file)
        if checksum is None:
            raise FieldwiseError(f"{path} is not a fieldwise {content} file, or its start is damaged.")
        if checksum[1] != checksum[2]:
            raise FieldwiseError(f"{path} is damaged or cut short: its checksum is wrong. Copy or save it again.")
        metadata, tensors = _metadata_and_tensors(file)
    header = json.loads(metadata, object_hook=partial(_joined, tensors))
    if header["format_version"] > FORMAT_VERSION:
        raise FieldwiseError(
            f"{path} was written by fieldwise {header['written_by']}, in a newer format. Upgrade fieldwise."
        )
    if content not in header:
        raise FieldwiseError(f"{path} is a fieldwise file, but not a {content}.")
    return header[content]
