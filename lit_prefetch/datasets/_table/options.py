"""What a dataset asks of a table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableOptions:
    fields: tuple[str, ...]
    # The field that names the image.
    path_field: str
    delimiter: str | None
    encoding: str | None
    header: bool | None
    max_line: int
    # A table needs a header, has quoted cells and may leave out unused last ones.
    # An index may be bare lines, whose last field takes the rest.
    is_table: bool = False

    @property
    def path_at(self) -> int:
        return self.fields.index(self.path_field)

    def cache_key(self) -> str:
        return repr((self.fields, self.delimiter, self.encoding, self.header))
