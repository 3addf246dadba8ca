"""Unpickling of plain containers and integer arrays, without importing or calling anything else."""

import math
import pickle
import pickletools
import re
from io import BytesIO
from typing import Any

import numpy as np

from inkfit.imaging.ops import Array

_MAX_OPCODES = 2_000_000  # CIFAR-100's training file has about 200,000
_MAX_TUPLES = 256  # excluding the arguments of calls; an array needs three
_ALLOWED_OPCODES = re.compile(
    r"PROTO|FRAME|STOP|MARK|NONE|NEWTRUE|NEWFALSE|BININT[12]?|LONG1?|INT|(BIN)?FLOAT|BYTEARRAY8"
    r"|(SHORT_)?(BIN)?(STRING|BYTES|UNICODE)|(EMPTY_)?(LIST|DICT|TUPLE[123]?)|APPENDS?|SETITEMS?"
    r"|(LONG_)?(BIN)?(PUT|GET)|MEMOIZE|(STACK_)?GLOBAL|REDUCE|BUILD|READONLY_BUFFER"
)


class _PickledDtype:
    """Stands in for `numpy.dtype`, so that NumPy never sees an unvalidated state."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class PickledArray:
    """Stands in for `numpy.ndarray`. It allocates nothing for the shape that a file declares."""

    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[-4:]

    def to_array(self) -> Array:
        shape, dtype, is_fortran, content = self.state
        if not re.fullmatch(r"[<>|=][iu][1248]", code := dtype.byte_order + dtype.code):
            raise pickle.UnpicklingError(f"dtype {code[:20]!r} is not an integer type")
        values = np.frombuffer(content.encode("latin1") if type(content) is str else content, code)
        if len(shape) > 4 or math.prod(map(int, shape)) != len(values):
            raise pickle.UnpicklingError("an array's shape does not match its size")
        return values.reshape(shape, order="F" if is_fortran else "C")


def _wrap_buffer(content: bytes, dtype: object, shape: object, order: str) -> PickledArray:
    array = PickledArray()
    array.state = shape, dtype, order == "F", content
    return array


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each result is a new function, since the BUILD opcode can set attributes on it.
        match module.replace("numpy._core", "numpy.core"), name:
            case ("numpy.core.multiarray", "_reconstruct") | ("numpy", "ndarray"):
                return lambda *_: PickledArray()
            case "numpy", "dtype":
                return lambda code, *_: _PickledDtype(code)
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _wrap_buffer(*arguments)
            case "_codecs", "encode":  # bytes in protocol 2, which stay Latin-1 text
                return lambda text, _: text
        raise pickle.UnpicklingError(f"{module[:50]}.{name[:50]} is not an array type")


def load_array_pickle(content: bytes) -> Any:
    """Unpickle `content`. An array becomes a `PickledArray`, and Python 2's strings are Latin-1."""
    _check_opcodes(content)
    return _ArrayUnpickler(BytesIO(content), encoding="latin1").load()


def _check_opcodes(content: bytes) -> None:
    """Reject what would take memory or time out of proportion to the size of `content`."""
    previous, memo_size, tuple_count, tuple_keys = "", 0, 0, set()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        name = opcode.name
        if count > _MAX_OPCODES or not _ALLOWED_OPCODES.fullmatch(name):
            raise pickle.UnpicklingError(f"opcode {name} at position {count} is not allowed")
        if name == "MEMOIZE" or name.endswith("PUT"):
            key: Any = memo_size if argument is None else argument
            if key > memo_size + 1 or key < memo_size:
                raise pickle.UnpicklingError(f"memo index {key} is out of sequence")
            memo_size = key + 1
            if previous.startswith("TUPLE"):
                tuple_keys.add(key)
        elif name != "FRAME":
            # Hashing tuples that are shared or deeply nested takes exponential time or stack.
            tuple_count += previous.startswith("TUPLE") and name != "REDUCE"
            if tuple_count > _MAX_TUPLES or (name.endswith("GET") and argument in tuple_keys):
                raise pickle.UnpicklingError("tuples are shared or too numerous")
            previous = name
