"""The parts of an fsspec URL, which may be a chain such as ``zip://train::s3://bucket/photos.zip``."""

import re
from typing import NamedTuple

from lit_prefetch._adapters.fsspec import can_wrap
from lit_prefetch._storage.secrets import shown

_WEB = ("http://", "https://")
# The characters of a file's name that a web address would read as something else. The client escapes the rest.
_ESCAPES = str.maketrans({"%": "%25", "#": "%23", "?": "%3F"})
# Not the `::` of an IPv6 address.
_LINK_SEPARATOR = re.compile(r"::(?![\da-fA-F:]*\])")


class Url(NamedTuple):
    """Joined, the four give the URL. ``protocol`` and ``path`` are of the link that names the file."""

    # Links such as `simplecache::`, which name no file.
    before: str
    protocol: str
    path: str
    # A web address's query, or the links to the archive that holds the file.
    after: str

    @property
    def is_web(self) -> bool:
        return self.protocol in _WEB

    @property
    def is_chain(self) -> bool:
        return bool(self.before) or self.after.startswith("::")

    def with_path(self, path: str) -> str:
        return f"{self.before}{self.protocol}{path}{self.after}"

    def escaped(self, name: str) -> str:
        return name.translate(_ESCAPES) if self.is_web else name


def split(url: str) -> Url:
    links = _LINK_SEPARATOR.split(url) if "::" in url else [url]
    before = ""
    while len(links) > 1 and ("://" not in links[0] or links[0].endswith("cache://")):
        before += f"{links.pop(0)}::"
    protocol, separator, path = links[0].partition("://")
    after = "".join(f"::{link}" for link in links[1:])
    if protocol + separator in _WEB:
        path, question_mark, query = path.partition("?")
        after = question_mark + query + after
    return Url(before, protocol + separator, path, after)


def check_chain(text: str) -> None:
    """Refuse sources that are joined with ``::``, as WebDataset joins them. fsspec would read one of them."""
    for link in _LINK_SEPARATOR.split(text)[:-1]:
        if not can_wrap(link.partition("://")[0]):
            raise ValueError(f"{shown(text)} joins several sources with '::'; pass them as a list")
