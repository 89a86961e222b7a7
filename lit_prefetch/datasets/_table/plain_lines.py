"""Parse the plain lines of a block with pyarrow. Most files have no others.

A plain line is one whole record with every column, standard quoting and a path. pyarrow would silently change or drop
parts of any other line, such as the quotes of ``"Hello" sign``, so those are left to ``csv``.
"""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._adapters.pyarrow import Array, arrow, compute, joined, pool, take, texts_in, to_mask
from lit_prefetch.datasets._table.layout import Layout

# Nearly every path has one of these. Those that the header lacks tell a record from a blank line or a second header.
_OF_A_PATH = "./0123456789"


class Block(NamedTuple):
    # Line i lies between `edges[i]` and `edges[i + 1]` of the block.
    edges: NDArray[np.int64]
    is_plain: NDArray[np.bool_]
    # Of the plain lines alone: their text, and each field that was asked for, with any outer spaces.
    texts: Array
    columns: list[Array]


def _escaped(text: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in text.encode())


def _line_pattern(layout: Layout, path_column: int, has_quotes: bool) -> str:
    dialect = layout.dialect
    separator = _escaped(dialect.delimiter)
    taken = dialect.delimiter + "".join(layout.header or ())
    of_a_path = _escaped("".join(character for character in _OF_A_PATH if character not in taken) or "\0")
    quote = '"' if has_quotes else ""
    bare = rf"[^{separator[:4]}{quote}\r\n]*"
    inside = r'(?:[^"\r\n]|"")*'
    cells = [bare] * dialect.used
    cells[path_column] = f"{bare}[{of_a_path}]{bare}"
    if has_quotes:
        # A quote is plain text once a cell has begun. csv lets spaces stand before an opening quote, and pyarrow not.
        begun = rf' *[^{separator}" \r\n][^{separator}\r\n]*'
        cells = [f'(?: *|{begun}|"{inside}")'] * dialect.used
        cells[path_column] = f'(?:{bare}[{of_a_path}]{bare}|"{inside}[{of_a_path}]{inside}")'
    elif layout.is_open_ended and not dialect.blank:
        cells[-1] += r"[^\r\n]*"
    return separator.join(cells) + separator * dialect.blank + r"\r*\n"


def _matches(texts: Array, pattern: str) -> NDArray[np.bool_]:
    return to_mask(compute("match_substring_regex", texts.view(arrow().large_binary()), pattern))


def _plain_ones(data: bytes, lines: Array, pattern: str) -> NDArray[np.bool_]:
    # One match of the whole block takes less time than one for each line.
    if _matches(texts_in(data, np.array([0, len(data)], np.int64)), f"^(?:{pattern})*$")[0]:
        is_plain = np.ones(len(lines), bool)
    else:
        is_plain = _matches(lines, f"^{pattern}$")
    if codecs.BOM_UTF8[:1] in data and codecs.BOM_UTF8 in data:  # One byte is found much faster.
        is_plain &= ~_matches(lines, _escaped("\ufeff"))
    return is_plain


def _split(lines: Array, layout: Layout, columns: Sequence[int]) -> list[Array]:
    width = layout.dialect.width
    cells = compute("split_pattern", lines, layout.dialect.delimiter, max_splits=width - 1).values
    return [take(cells, np.arange(column, len(cells), width)) for column in columns]


def _parse_quoted(lines: Array, layout: Layout, columns: Sequence[int]) -> list[Array]:
    pa = arrow()
    csv = arrow("csv")
    data, _ = joined(lines)
    names = [str(column) for column in range(layout.dialect.width)]
    table = csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(delimiter=layout.dialect.delimiter),
        csv.ConvertOptions(
            include_columns=[names[column] for column in set(columns)],
            column_types=dict.fromkeys(names, pa.large_string()),
            check_utf8=False,
        ),
        pool(),
    )
    table = table.combine_chunks(pool())
    return [table[names[column]].chunk(0) for column in columns]


def parse_block(data: bytes, layout: Layout, path_column: int, columns: Sequence[int]) -> Block:
    """``data`` is whole lines. It is parsed as bytes, so the caller must check that it is UTF-8."""
    inner_edges = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1
    edges = np.concatenate([[0], inner_edges, [len(data)]], dtype=np.int64)
    lines = texts_in(data, edges)
    has_quotes = layout.dialect.quoted and b'"' in data
    is_plain = _plain_ones(data, lines, _line_pattern(layout, path_column, has_quotes))
    if has_quotes and (layout.dialect.delimiter == " " or not layout.dialect.delimiter.isascii()):
        is_plain[:] = False  # csv takes several spaces for one, and pyarrow takes only ASCII.
    if not is_plain.all():
        lines = take(lines, np.flatnonzero(is_plain))
    if not len(lines) or not columns:
        return Block(edges, is_plain, lines, [lines] * len(columns))
    cells = _parse_quoted(lines, layout, columns) if has_quotes else _split(lines, layout, columns)
    return Block(edges, is_plain, lines, cells)
