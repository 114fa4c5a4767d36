"""Stores, runs and models that released commits wrote. Never rewrite an archive: add one for each new format."""

import tarfile
import tempfile
from functools import cache
from pathlib import Path

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "fixtures/formats"
RELEASED_FORMATS = sorted(int(archive.name.partition(".")[0]) for archive in ARCHIVE_DIRECTORY.glob("*.tar.xz"))
_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="raybat-formats-")


@cache
def extract_format_fixture(format_version):
    """Return a directory with `store`, a finished `run` and an `unfinished` search. Copy it before writing to it."""
    output_directory = Path(_TEMPORARY_DIRECTORY.name, str(format_version))
    with tarfile.open(ARCHIVE_DIRECTORY / f"{format_version}.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory
