"""The release, and the format of the files that it saves."""

__version__ = "0.8.0"

FORMAT_VERSION = 8


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version}, by a newer freeformer_forecast. This one "
            f"reads formats up to {FORMAT_VERSION}. Upgrade the package."
        )
