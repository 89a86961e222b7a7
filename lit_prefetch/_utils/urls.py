"""Split URLs, and keep their credentials out of messages, checkpoints and cache names."""

import re
from typing import NamedTuple

from lit_prefetch._adapters.fsspec import can_wrap
from lit_prefetch._utils.keys import derive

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


# On the web a user's name alone is a token. Elsewhere it may be a container's, as in `abfs://container@account`.
_USER = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|(?:(?<=http://)|(?<=https://))[^/?#@\s]+@", re.IGNORECASE)
_NAMES = r"x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(?:signature|token|secret|password|key|keyid|key-pair-id)|sig|policy"
_PARAMETER = re.compile(rf"(?<=[?&])({_NAMES})=[^&\s'\"]+", re.IGNORECASE)
# The signing schemes of S3, Google Cloud Storage, CloudFront and Azure. Their values say who may read a file.
_IS_SIGNED = re.compile(r"[?&](x-amz-signature|x-goog-signature|awsaccesskeyid|googleaccessid|key-pair-id|sv)=", re.I)
_SIGNING = re.compile(r"x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|key-pair-id|signature|sig|policy", re.IGNORECASE)


def shown(text: str) -> str:
    """``text`` without the passwords and signatures of any URLs in it."""
    return _PARAMETER.sub(r"\1=...", _USER.sub("", text)) if "://" in text else text


def secrets_in(text: str) -> list[str]:
    """Return the passwords and the parameters' values that ``shown`` takes out."""
    if "://" not in text:
        return []
    credentials = (user.removesuffix("@").partition(":") for user in _USER.findall(text))
    passwords = [password or name for name, _, password in credentials]
    return passwords + [parameter[0].partition("=")[2] for parameter in _PARAMETER.finditer(text)]


def cache_name(url: str) -> str:
    """Return the name by which every index and cache knows a file. It holds no secret.

    A URL that is signed again keeps its name. Any other hidden value may choose the file, as in ``?key=train.tar``,
    so a hash of it is added.
    """
    clean = shown(url)
    if clean == url:
        return url
    is_signed = _IS_SIGNED.search(url) is not None
    hidden = _USER.findall(url)
    for parameter in _PARAMETER.finditer(url):
        if not (is_signed and _SIGNING.fullmatch(parameter[1])):
            hidden.append(parameter[0])
    return f"{clean} ({derive(*hidden):016x})" if hidden else clean


class Secrets:
    """Takes a URL's credentials off as it enters a dataset, and puts them back for each request."""

    def __init__(self) -> None:
        self._urls: dict[str, str] = {}
        self._hosts: dict[str, str] = {}

    def hide(self, url: str) -> str:
        if (clean := shown(url)) == url:
            return url
        if (user := _USER.search(url)) is not None:
            host = url[user.end() :].partition("/")[0]
            self._hosts[f"{url[: user.start()]}{host}/"] = f"{url[: user.end()]}{host}/"
        while self._urls.setdefault(clean, url) != url:  # Two files that differ in their tokens alone.
            clean += "."
        return clean

    def reveal(self, url: str) -> str:
        """``url`` is what ``hide`` gave, or a file in that folder or on that host."""
        if not self._urls:
            return url
        if url in self._urls:
            return self._urls[url]
        address, question_mark, query = url.partition("?")
        folder = address
        while question_mark and "/" in folder:
            folder = folder.rpartition("/")[0]
            signed = self._urls.get(f"{folder}?{query}") or self._urls.get(f"{folder}/?{query}")
            if signed is not None:
                url = f"{address}?{signed.partition('?')[2]}"
                break
        for clean, with_password in self._hosts.items():
            if url.startswith(clean):
                return with_password + url.removeprefix(clean)
        return url
