"""Parse the plain lines of a block with pyarrow. Most files have no others.

A plain line is one whole record with every column, standard quoting and a path. pyarrow would silently change or drop
parts of any other line, such as the quotes of ``"Hello" sign``, so those are left to ``csv``.
"""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_prefetch._adapters.pyarrow import Array, arrow, compute, joined, pool, take, texts_in, to_mask
from lit_prefetch.datasets._table.layout import Layout

# Nearly every path has one of these. Those that the header lacks tell a record from a blank line or a second header.
_OF_A_PATH = "./0123456789"
_CR = ord("\r")


class Block(NamedTuple):
    # Line i lies between `edges[i]` and `edges[i + 1]` of the block.
    edges: NDArray[np.int64]
    is_plain: NDArray[np.bool_]
    # Of the plain lines alone: their text, and each field that was asked for, with any outer spaces.
    texts: Array
    columns: list[Array]


def _escaped(text: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in text.encode())


def _path_characters(layout: Layout) -> str:
    taken = layout.dialect.delimiter + "".join(layout.header or ())
    return "".join(character for character in _OF_A_PATH if character not in taken) or "\0"


def _line_pattern(layout: Layout, path_column: int, has_quotes: bool) -> str:
    dialect = layout.dialect
    separator = _escaped(dialect.delimiter)
    of_a_path = _escaped(_path_characters(layout))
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


def _has_bom(data: bytes) -> bool:
    return codecs.BOM_UTF8[:1] in data and codecs.BOM_UTF8 in data  # One byte is found much faster.


def _plain_ones(data: bytes, lines: Array, pattern: str) -> NDArray[np.bool_]:
    is_plain = _matches(lines, f"^{pattern}$")
    return is_plain & ~_matches(lines, _escaped("\ufeff")) if _has_bom(data) else is_plain


def _split(lines: Array, layout: Layout, columns: Collection[int]) -> dict[int, Array] | None:
    width = layout.dialect.width
    most_splits = width - 1 if layout.is_open_ended else width
    rows = compute("split_pattern", lines, layout.dialect.delimiter, max_splits=most_splits)
    if compute("min_max", compute("list_value_length", rows)).as_py() != {"min": width, "max": width}:
        return None
    return {column: take(rows.values, np.arange(column, width * len(rows), width)) for column in columns}


def _parse_quoted(lines: Array, layout: Layout, columns: Collection[int]) -> dict[int, Array] | None:
    pa = arrow()
    csv = arrow("csv")
    data, _ = joined(lines)
    names = [str(column) for column in range(layout.dialect.width)]
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=layout.dialect.delimiter),
            csv.ConvertOptions(
                include_columns=[names[column] for column in columns],
                column_types=dict.fromkeys(names, pa.large_string()),
                check_utf8=False,
            ),
            pool(),
        )
    except pa.ArrowInvalid:
        return None
    table = table.combine_chunks(pool())
    return {column: table[names[column]].chunk(0) for column in columns} if len(table) == len(lines) else None


def _has_standard_bytes(data: bytes, edges: NDArray[np.int64], delimiter: str, has_quotes: bool) -> bool:
    """Whether each CR ends a line, and each quote stands at the edge of a cell or is doubled."""
    codes = np.frombuffer(data, np.uint8)
    if not data.endswith(b"\n") or _has_bom(data):
        return False
    if b"\r" in data and np.count_nonzero(codes == _CR) != np.count_nonzero(codes[edges[1:] - 2] == _CR):
        return False
    if not has_quotes:
        return True
    quotes = np.flatnonzero(codes == ord('"'))
    # Quotes open and close in turn. For one at offset 0, the byte before is the block's last line feed.
    before_and_after = codes.take(quotes[0::2] - 1).tobytes() + codes.take(quotes[1::2] + 1).tobytes()
    return len(quotes) % 2 == 0 and not before_and_after.translate(None, f'{delimiter}"\r\n'.encode())


def _are_paths(cells: Array, layout: Layout) -> bool:
    """Look only where the dot of an ending or the digit of an id usually is, and then in the rest."""
    characters = _path_characters(layout)
    data, ends = joined(cells)
    shortest = np.diff(ends, prepend=0).min()
    for distance in (4, 5, 6, 3):
        if distance <= shortest:
            found = np.frombuffer(data, np.uint8).take(ends - distance).tobytes()
            if not found.translate(None, characters.encode()):
                return True
    return bool(_matches(cells, f"[{_escaped(characters)}]").all())


def parse_block(data: bytes, layout: Layout, path_column: int, columns: Sequence[int]) -> Block:
    """``data`` is whole lines. It is parsed as bytes, so the caller must check that it is UTF-8."""
    dialect = layout.dialect
    inner_edges = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1
    edges = np.concatenate([[0], inner_edges, [len(data)]], dtype=np.int64)
    lines = texts_in(data, edges)
    has_quotes = dialect.quoted and b'"' in data
    parse = _parse_quoted if has_quotes else _split
    if has_quotes and (dialect.delimiter == " " or not dialect.delimiter.isascii()):
        is_plain = np.zeros(len(lines), bool)  # csv takes several spaces for one, and pyarrow takes only ASCII.
    else:
        # Parsing the whole block and checking the result is faster than matching each line first.
        if not dialect.blank and _has_standard_bytes(data, edges, dialect.delimiter, has_quotes):
            cells = parse(lines, layout, {path_column, *columns})
            if cells is not None and _are_paths(cells[path_column], layout):
                return Block(edges, np.ones(len(lines), bool), lines, [cells[column] for column in columns])
        is_plain = _plain_ones(data, lines, _line_pattern(layout, path_column, has_quotes))
    lines = take(lines, np.flatnonzero(is_plain))
    cells = parse(lines, layout, set(columns)) if len(lines) and columns else dict.fromkeys(columns, lines)
    assert cells is not None, "a plain line has every column"
    return Block(edges, is_plain, lines, [cells[column] for column in columns])
