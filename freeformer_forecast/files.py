"""Write files so that a failure leaves the earlier ones intact, and notice damage to them."""

import hashlib
import os
import shutil
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

# A zip archive ends with a record of 22 bytes, whose last two count the bytes of a comment.
_END_RECORD, _END_LENGTH = b"PK\x05\x06", 22
_SEAL = b"freeformer sha256 "
_SEAL_LENGTH = len(_SEAL) + 64


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a stand-in for ``destination``. It, and files written beside it, move in on success."""
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"The folder {destination.parent} does not exist. Create it first.")
    _refuse_folder(destination)
    with TemporaryDirectory(prefix=".saving-", dir=destination.parent) as folder:
        yield Path(folder, destination.name)
        # Longest name first, so the main file arrives after its companions.
        written = sorted(Path(folder).iterdir(), key=lambda path: -len(path.name))
        for path in written:
            _refuse_folder(earlier := destination.with_name(path.name))
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            # A new companion is as private as its main file.
            with suppress(FileNotFoundError):
                shutil.copymode(earlier if earlier.exists() else destination, path)
        with _locked(destination.parent):
            for path in written:
                path.replace(destination.with_name(path.name))


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Let one save at a time move its files in, on file systems that can lock a folder."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def sealed(archive: bytes) -> bytes:
    """A zip archive with the checksum of all its bytes as its comment, which readers skip."""
    body = archive[:-2] + _SEAL_LENGTH.to_bytes(2, "little")
    return body + _SEAL + hashlib.sha256(body).hexdigest().encode()


def require_intact(path: Path) -> str | None:
    """Check an archive, and return its seal. Without one, it has only its members' checksums."""
    content, digest = path.read_bytes(), None
    if content[-_END_LENGTH:].startswith(_END_RECORD) and content.endswith(b"\0\0"):
        try:
            with zipfile.ZipFile(path) as archive:
                is_intact = archive.testzip() is None
        except Exception:  # A damaged header can raise nearly anything.
            is_intact = False
    else:
        digest = hashlib.sha256(memoryview(content)[:-_SEAL_LENGTH]).hexdigest()
        is_intact = content.endswith(_SEAL + digest.encode())
    if not is_intact:
        raise ValueError(
            f"{path} is truncated or damaged, or is no saved model. Copy or save it again."
        )
    return digest
