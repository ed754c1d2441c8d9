"""Write files so that a failure leaves the earlier ones intact."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield a stand-in for ``destination``. It, and files written beside it, move in on success."""
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"The folder {destination.parent} does not exist. Create it first.")
    with TemporaryDirectory(prefix=".saving-", dir=destination.parent) as folder:
        yield Path(folder, destination.name)
        # Longest name first, so the main file arrives after its companions.
        written = sorted(Path(folder).iterdir(), key=lambda path: -len(path.name))
        for path in written:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in written:
            path.replace(destination.parent / path.name)
