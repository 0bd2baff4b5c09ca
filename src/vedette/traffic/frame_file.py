"""`FrameFile`: compressed data frames in a temporary file."""

import tempfile
import weakref
from io import BytesIO
from pathlib import Path

import polars as pl

from vedette.io.files import translate_write_errors


class FrameFile:
    """The file has no name, so a crash leaves no log data behind."""

    def __init__(self) -> None:
        with translate_write_errors(Path(tempfile.gettempdir())):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = [0]

    def append_frame(self, frame: pl.DataFrame) -> int:
        """Write `frame`, and return its index."""
        content = BytesIO()
        frame.write_ipc(content, compression="lz4")
        with translate_write_errors(Path(tempfile.gettempdir())):
            self._file.seek(self._offsets[-1])
            self._file.write(content.getbuffer())
            self._file.flush()
        self._offsets.append(self._file.tell())
        return len(self._offsets) - 2

    def read_frame(self, index: int) -> pl.DataFrame:
        start, end = self._offsets[index : index + 2]
        self._file.seek(start)
        return pl.read_ipc(self._file.read(end - start))
