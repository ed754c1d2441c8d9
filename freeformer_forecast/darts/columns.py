"""Match columns by name, since the network knows them only by position."""

from collections.abc import Collection, Hashable, Sequence

ENCODER_PREFIX = "darts_enc_"
MOST_NAMES_SHOWN = 10


def _listed(names: Sequence[Hashable]) -> str:
    rest = len(names) - MOST_NAMES_SHOWN
    return f"{list(names[:MOST_NAMES_SHOWN])}" + (f" and {rest} more" if rest > 0 else "")


def column_mismatch(
    label: str, expected: Collection[Hashable], given: Collection[Hashable]
) -> ValueError:
    expected_set, given_set = set(expected), set(given)
    differences = {
        "missing": [name for name in expected if name not in given_set],
        "not seen in training": [name for name in given if name not in expected_set],
    }
    listed = "; ".join(f"{kind}: {_listed(names)}" for kind, names in differences.items() if names)
    return ValueError(
        f"The columns of {label} differ from those that the model was trained on ({listed}). "
        "Pass the same columns, in any order, or train a new model."
    )


class ColumnMatcher:
    """Finds the network's order for a set of names.

    ``layouts`` lists the names that training has seen, each in the network's order. Names with
    nothing in common with those go by position, as in Darts' other global models. With ``learn``,
    they join the list.
    """

    def __init__(self, layouts: list[list[str]], *, learn: bool) -> None:
        self.layouts, self.learn = layouts, learn
        self._layout_of = {name: layout for layout in layouts for name in layout}

    def order(self, names: list[str], label: str) -> list[int] | None:
        """The positions in ``names`` of the network's columns, or None if they are in order."""
        if self.layouts and names == self.layouts[0]:
            return None
        own_names = (name for name in names if not name.startswith(ENCODER_PREFIX))
        layout = next(
            (self._layout_of[name] for name in own_names if name in self._layout_of), None
        )
        if layout is None:
            if self.layouts and len(names) != len(self.layouts[0]):
                raise column_mismatch(label, self.layouts[0], names)
            if self.learn and (len(names) > 1 or not self.layouts):
                self.layouts.append(names)
                self._layout_of.update(dict.fromkeys(names, names))
            return None
        if set(names) != set(layout):
            raise column_mismatch(label, layout, names)
        positions = {name: position for position, name in enumerate(names)}
        return [positions[name] for name in layout]
