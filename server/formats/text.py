"""Bytes, compressed or not, as UTF-8 text."""

import io
import math
from collections.abc import Callable
from typing import IO

from xopen import xopen

from lozenge.model.errors import InputError, TooLargeError


class _Nameless(io.RawIOBase):
    """Hides a file's name, so that its content decides the compression: browsers unpack files still named .gz."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class TextInput:
    def __init__(self, file: IO[bytes], max_characters: float = math.inf) -> None:
        unpacked = xopen(io.BufferedReader(_Nameless(file)), "rb", threads=0)
        self._text = io.TextIOWrapper(unpacked, encoding="utf-8-sig")
        self._limit = self._room = max_characters

    def readline(self, most: int) -> str:
        return self._take(self._text.readline, most)

    def read(self, most: int | None = None) -> str:
        return self._take(self._text.read, int(self._room) + 1 if most is None else most)

    def _take(self, read: Callable[[int], str], most: int) -> str:
        try:
            text = read(most)
            if "\0" in text:
                raise UnicodeError
        except UnicodeError:
            raise InputError(
                "the input is not UTF-8 text (is it UTF-16, Latin-1, an Office file, or a zip or tar archive?); "
                "save it as plain text in UTF-8"
            ) from None
        except Exception as error:  # each decompressor has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise InputError(
                "the compressed input is truncated or damaged; download or copy it again"
            ) from None
        self._room -= len(text)
        if self._room < 0:
            raise TooLargeError(
                f"the input is over the limit of {self._limit:,.0f} bytes once it is decompressed"
            )
        return text
