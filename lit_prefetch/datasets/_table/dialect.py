"""Split the text of one record into its fields."""

import csv
from dataclasses import dataclass


class OpenQuote(Exception):
    """The text ends inside a quoted cell, which may go on in the next line."""


@dataclass(frozen=True)
class Dialect:
    """How one file lays its records out."""

    delimiter: str
    quoted: bool
    # For each field, the column that holds it.
    columns: tuple[int, ...]
    # How many columns there are, and how many of the last are blank ones that a spreadsheet added.
    width: int
    blank: int = 0

    def cells(self, text: str) -> list[str]:
        if self.quoted and '"' in text:
            try:
                return next(csv.reader([text], delimiter=self.delimiter, strict=True, skipinitialspace=True))
            except csv.Error as error:
                if "end of data" in str(error):
                    raise OpenQuote from None
                # Text after a closing quote: a person typed these quotes, and they belong to the value.
        return text.split(self.delimiter)

    def values(self, text: str) -> list[str] | None:
        """The record's fields, or ``None`` if it is short. The last column takes what is left over."""
        cells = self.cells(text.rstrip("\r\n"))
        used = self.width - self.blank
        for _ in range(self.blank):
            if len(cells) > used and not cells[-1].strip():
                cells.pop()
        if len(cells) < used:
            return None
        if len(cells) > used:
            if self.quoted and not any(cell.lstrip().startswith('"') for cell in text.split(self.delimiter)):
                cells = text.split(self.delimiter)[: len(cells)]  # Keep the spaces after each delimiter.
            cells[used - 1 :] = [self.delimiter.join(cells[used - 1 :])]
        return [cells[column].strip().replace("\r\n", "\n") for column in self.columns]

    def column(self, texts: list[str], field: int) -> list[str] | None:
        """One field of many records at once, or ``None`` if any of them needs ``values``."""
        try:
            reader = (
                csv.reader(texts, delimiter=self.delimiter, strict=True, skipinitialspace=True) if self.quoted else None
            )
            at = self.columns[field]
            width = self.width
            rows = (text.split(self.delimiter) for text in texts) if reader is None else reader
            cells = [row[at].strip() for row in rows if len(row) == width]
        except csv.Error:
            return None
        return cells if len(cells) == len(texts) and not any("\r" in cell for cell in cells) else None
