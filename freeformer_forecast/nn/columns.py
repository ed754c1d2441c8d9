"""Everything that the network knows about each column, in one table."""

from torch import Tensor, nn

from freeformer_forecast.nn.indexing import take_rows


class ColumnTable(nn.Module):
    """Each parameter and buffer has a row for each column, after a neutral one for new columns."""

    def __init__(self, n_variates: int) -> None:
        super().__init__()
        self.n_variates = n_variates

    def add(self, name: str, neutral: Tensor, *, trained: bool = False) -> None:
        rows = neutral.expand(self.n_variates + 1, *neutral.shape).clone()
        if trained:
            self.register_parameter(name, nn.Parameter(rows))
        else:
            self.register_buffer(name, rows)

    def __getitem__(self, name: str) -> Tensor:
        """The known columns' rows, as a view that can be written to."""
        rows: Tensor = getattr(self, name)
        return rows[1:]

    def forward(self, variates: Tensor | None) -> Columns:
        return Columns(self, variates)


class Columns:
    """The table's rows for a batch's variates: (batch or 1, variates, ...)."""

    def __init__(self, table: ColumnTable, variates: Tensor | None) -> None:
        self.table, self.variates = table, variates

    def __getitem__(self, name: str) -> Tensor:
        if self.variates is None:
            return self.table[name].unsqueeze(0)
        return take_rows(getattr(self.table, name), self.variates + 1)
