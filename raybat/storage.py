"""Local and remote paths behind one type, with atomic writes."""

from __future__ import annotations

import errno
import io
import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raybat.errors import RaybatError
from raybat.outages import patiently

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"


class File(NamedTuple):
    path: str  # relative, with forward slashes
    size: int
    modified: int


def cache_folder() -> Path:
    """Where this machine keeps prepared data sets and its copies of remote stores."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("RAYBAT_CACHE") or Path(home) / "raybat").absolute()


@cache
def _filesystem(root: str, process: int) -> Any:
    """One for each process. A forked one would share its parent's connections, and get the answers meant for it."""
    from pyarrow import fs

    if not root:
        return fs.LocalFileSystem()
    if root.startswith("s3://") and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
        # from_uri would ask AWS itself for the bucket's region.
        return fs.S3FileSystem(endpoint_override=endpoint, region=os.environ.get("AWS_DEFAULT_REGION", "us-east-1"))
    return fs.FileSystem.from_uri(root)[0]


@dataclass(frozen=True)
class Location:
    """An absolute local path, or an `s3://` or `gs://` address."""

    uri: str

    @staticmethod
    def of(path: PathLike | Location) -> Location:
        text = str(path)
        scheme, remote, _ = text.partition("://")
        if remote and scheme not in ("s3", "gs"):
            raise RaybatError(f"{text}: only local paths, s3:// and gs:// are supported.")
        return Location(text.rstrip("/") if remote else os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri.rstrip('/')}/{name}")

    @property
    def remote(self) -> bool:
        return "://" in self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def path(self) -> str:
        """The path as `filesystem` takes it."""
        return self.uri.split("://", 1)[-1]

    @property
    def filesystem(self) -> Any:
        return _filesystem(self._root, os.getpid())

    @property
    def _root(self) -> str:
        return "/".join(self.uri.split("/")[:3]) if self.remote else ""

    def patiently[Result](self, action: Callable[[], Result]) -> Result:
        """Do something to this file, and wait out a short outage of its storage."""
        return patiently(action, self._root or self.parent.uri, self.uri)

    def _change(self, action: Callable[[], object]) -> None:
        """The right to write is asked for at each attempt, since it may have gone during an outage."""

        def attempt() -> None:
            for folder, check in list(_guards.items()):
                if f"{self.uri}/".startswith(f"{folder.uri}/"):
                    check()
            action()

        self.patiently(attempt)

    def _info(self) -> Any:
        return self.patiently(lambda: self.filesystem.get_file_info(self.path))

    def exists(self) -> bool:
        return bool(self._info().type) if self.remote else os.path.exists(self.uri)

    def is_file(self) -> bool:
        return bool(self._info().is_file) if self.remote else os.path.isfile(self.uri)

    def is_folder(self) -> bool:
        return self.exists() and not self.is_file() if self.remote else os.path.isdir(self.uri)

    def size(self) -> int:
        """Of one file, in bytes."""
        if (size := self._info().size) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.uri)
        return size

    def _list(self, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self.patiently(lambda: self.filesystem.get_file_info(selector))

    def names(self) -> list[str]:
        """What this folder holds; nothing if it does not exist."""
        if self.remote:
            return sorted(info.base_name for info in self._list(recursive=False))
        return sorted(os.listdir(self.uri)) if os.path.exists(self.uri) else []

    def walk(self) -> list[File]:
        """Every file below this folder, through links too, without hidden files and archive litter."""
        if self.remote:
            infos = [info for info in self._list(recursive=True) if info.is_file]
            files = [File(info.path[len(self.path) + 1 :], info.size, info.mtime_ns) for info in infos]
            return sorted(file for file in files if not any(map(_hidden, file.path.split("/"))))
        return sorted(_walk_local(self.uri, "", frozenset()))

    def read_bytes(self) -> bytes:
        return self.patiently(self.read_once)

    def read_once(self) -> bytes:
        """With no second try."""
        if not self.remote:
            return Path(self.uri).read_bytes()
        while True:  # Arrow asks for the size and then for that many bytes, which cuts an object that grew in between
            with self.filesystem.open_input_stream(self.path, compression=None) as stream:
                content = stream.read()
            if (self.filesystem.get_file_info(self.path).size or 0) <= len(content):
                return content

    def write_bytes(self, content: bytes) -> None:
        """Replace the file whole or not at all: a signal, a kill or a full disk leaves what was there."""
        self._change(lambda: self.write_once(content))

    def write_once(self, content: bytes) -> None:
        """With no second try, and past any guard."""
        if self.remote:
            _away_from_signals(lambda: self._upload(content))
            return
        os.makedirs(self.parent.uri, exist_ok=True)
        partial = Path(self.parent.uri, f".{uuid.uuid4().hex}{PARTIAL}")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.uri)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.uri) from None
        finally:
            partial.unlink(missing_ok=True)

    def _upload(self, content: bytes) -> None:
        """The object appears when the stream is closed, with whatever has been written by then."""
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(content)

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise RaybatError(f"{self} is not valid JSON: {error}") from None

    def write_json(self, content: Any) -> None:
        self.write_bytes(json.dumps(content, indent=1).encode() + b"\n")

    def read_table(self) -> pd.DataFrame:
        import pyarrow as pa
        import pyarrow.parquet as pq

        content = self.read_bytes()
        try:
            return pq.ParquetFile(pa.BufferReader(content)).read().to_pandas()
        except (pa.ArrowException, OSError) as error:
            raise RaybatError(f"{self} is damaged: {str(error).splitlines()[0][:100]}") from None

    def write_table(self, table: pd.DataFrame) -> None:
        buffer = io.BytesIO()
        table.to_parquet(buffer, index=False)
        self.write_bytes(buffer.getvalue())

    def move(self, target: Location) -> None:
        """Move one file."""
        if not self.remote:
            os.makedirs(target.parent.uri, exist_ok=True)
        target._change(lambda: self.filesystem.move(self.path, target.path))

    def download(self, target: Path) -> None:
        """Copy one file to this machine without holding it in memory."""
        partial = target.with_name(target.name + PARTIAL)

        def copy() -> None:
            with self.filesystem.open_input_stream(self.path, compression=None) as stream, partial.open("wb") as file:
                shutil.copyfileobj(stream, file, 1 << 23)

        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.patiently(copy)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        with suppress(FileNotFoundError):
            if self.is_file():
                self._change(lambda: self.filesystem.delete_file(self.path))
            elif self.exists():
                self._change(lambda: self.filesystem.delete_dir(self.path))


_guards: dict[Location, Callable[[], None]] = {}


@contextmanager
def guarded(folder: Location, check: Callable[[], None]) -> Iterator[None]:
    """Within the block, `check` is called before this process changes anything in `folder`, and may refuse."""
    _guards[folder] = check
    try:
        yield
    finally:
        del _guards[folder]


def _away_from_signals(action: Callable[[], None]) -> None:
    """Python runs signal handlers in the main thread alone. What one raises there waits until the action has ended."""
    if threading.current_thread() is not threading.main_thread():
        return action()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk_local(folder: str, prefix: str, above: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that is being listed
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if _hidden(entry.name):
                continue
            if _is_folder(entry):
                yield from _walk_local(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                # A broken link is listed, and skipped later.
                stat = entry.stat(follow_symlinks=not entry.is_symlink() or os.path.exists(entry.path))
                yield File(prefix + entry.name, stat.st_size, stat.st_mtime_ns)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """`DirEntry.is_dir` raises for a link to itself."""
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def check_free_or_own(folder: Location, marker: str, kind: str) -> None:
    """Refuse to write into a folder that holds someone else's files."""
    if folder.is_file():
        raise RaybatError(f"{folder} is a file. Give a folder for the {kind}.")
    names = [name for name in folder.names() if not _hidden(name)]
    if names and marker not in names:
        raise RaybatError(f"{folder} is not empty and is not a raybat {kind}. Choose another --out.")
