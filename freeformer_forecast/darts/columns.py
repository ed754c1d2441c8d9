"""Match columns by name, since the network knows them only by number."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property

ENCODER_PREFIX = "darts_enc_"
MOST_NAMES_SHOWN = 10
NEW = -1


def listed(names: Sequence[Hashable]) -> str:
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
    found = "; ".join(f"{kind}: {listed(names)}" for kind, names in differences.items() if names)
    return ValueError(
        f"The columns of {label} differ from those that the model was trained on ({found}). "
        "Pass the same columns, in any order, or train a new model."
    )


class ColumnMatcher:
    """Finds the network's number for each name.

    ``layouts`` lists the names that training has seen, each in the network's order. As many names
    with nothing in common with those go by position, as in Darts' other global models. With
    ``learn``, unknown names join this object's own copy of the list.
    """

    def __init__(self, layouts: list[list[str]], width: int, *, learn: bool) -> None:
        self.layouts = [list(layout) for layout in layouts] if learn else layouts
        self.width, self.learn = width, learn
        self.new: dict[str, None] = {}
        """The names that were unknown, in order."""

    @property
    def names(self) -> list[str]:
        """Darts' datasets have no names, so a model that trained on one has only numbers."""
        return self.layouts[0] if self.layouts else [str(number) for number in range(self.width)]

    @cached_property
    def _layout_of(self) -> dict[str, int]:
        numbered = reversed(list(enumerate(self.layouts)))
        return {name: number for number, layout in numbered for name in layout}

    def _closest_layout(self, names: list[str]) -> list[str] | None:
        """None if the names go by position."""
        if self.layouts and names == self.layouts[0]:
            return None
        own = (name for name in names if not name.startswith(ENCODER_PREFIX))
        if votes := Counter(self._layout_of[name] for name in own if name in self._layout_of):
            return self.layouts[votes.most_common(1)[0][0]]
        if self.width and len(names) != self.width:
            return self.names
        if self.learn and (len(names) > 1 or not self.layouts):
            self._layout_of.update(dict.fromkeys(names, len(self.layouts)))
            self.layouts.append(list(names))
            self.width = len(names)
        return None

    def order(self, names: list[str], label: str) -> list[int] | None:
        """The positions in ``names`` of all the network's columns, or None if they are in order."""
        if (layout := self._closest_layout(names)) is None:
            return None
        if set(names) != set(layout):
            raise column_mismatch(label, layout, names)
        positions = {name: position for position, name in enumerate(names)}
        return [positions[name] for name in layout]

    def numbers(self, names: list[str]) -> list[int] | None:
        """The number of each of any ``names``, or None if they are all the columns in order."""
        if (layout := self._closest_layout(names)) is None:
            return None
        known = {name: number for number, name in enumerate(layout)}
        new = [name for name in names if name not in known]
        self.new.update(dict.fromkeys(new))
        if self.learn and new:
            self.layouts = self.layouts or [self.names]
            for one in self.layouts:
                one.extend(new)
            for name in new:
                self._layout_of.setdefault(name, 0)
                known[name], self.width = self.width, self.width + 1
        return [known.get(name, NEW) for name in names]
