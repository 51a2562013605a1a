"""The models as they were when the server started, in one file that every worker maps.

A model's own files may be retrained or deleted while the server runs, so only one worker ever
reads them. The others, and any that replace them, share its weights instead of copying them.

`torch.load(mmap=True)` would need a path, and a file that has one outlives a killed server.
"""

import io
import mmap
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing import connection, reduction
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:  # a worker imports this module before bootstrap.py has pinned the sources
    from minigpt.models.info import LanguageModel

_ALIGNMENT = 64  # bytes, as torch aligns its own memory for the CPU's vector units


class Snapshot:
    """The system deletes the file when the last process closes it, even after a kill.

    Pass it to a process as an argument. The writer also gets `write_signal`, to close when done.
    """

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._read_signal, self.write_signal = multiprocessing.Pipe(duplex=False)

    def __getstate__(self) -> Any:
        if sys.platform == "win32":
            return self.file.name, self._read_signal
        return reduction.DupFd(self.file.fileno()), self._read_signal

    def __setstate__(self, state: Any) -> None:
        handle, self._read_signal = state
        if sys.platform == "win32":
            descriptor = os.open(handle, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)
        else:
            descriptor = handle.detach()
        self.file = os.fdopen(descriptor, "r+b")

    def write_models(self, models: Sequence["LanguageModel"]) -> None:
        """The tensors, then a pickle with each tensor's offset, then the pickle's size."""
        import torch  # here, because the server creates the file and must not import torch

        file = self.file

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if type(value) is not torch.Tensor or not value.numel():
                    return None  # a Parameter pickles its data as a plain tensor
                order = value.dim_order()  # a transposed matrix stays transposed
                stored = value.detach().permute(order).contiguous()
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                file.write(stored.flatten().view(torch.uint8).numpy().data)
                return offset, stored.dtype, stored.shape, order

        Pickler(pickled := io.BytesIO()).dump(list(models))
        file.write(pickled.getvalue() + pickled.tell().to_bytes(8))
        file.flush()

    def read_models(self) -> list["LanguageModel"]:
        """Wait for the writer. If it has failed, there are no models."""
        import torch

        connection.wait([self._read_signal])
        if not os.fstat(self.file.fileno()).st_size:
            return []
        mapped = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, saved: Any) -> torch.Tensor:
                offset, dtype, shape, order = saved
                flat = torch.frombuffer(mapped, dtype=dtype, count=shape.numel(), offset=offset)
                return flat.view(shape).permute([order.index(dim) for dim in range(len(order))])

        return Unpickler(io.BytesIO(mapped[-8 - int.from_bytes(mapped[-8:]) : -8])).load()

    def close(self) -> None:
        for resource in (self.file, self._read_signal, self.write_signal):
            resource.close()
