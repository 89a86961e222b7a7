"""Keep the credentials that a URL may hold out of messages, checkpoints and cache names."""

import re

_USER = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@")
_NAMES = r"x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(?:signature|token|secret|password|key|keyid|key-pair-id)|sig|policy"
_PARAMETER = re.compile(rf"(?<=[?&])({_NAMES})=[^&\s'\"]+", re.IGNORECASE)


def shown(text: str) -> str:
    """``text`` without the passwords and signatures of any URLs in it."""
    return _PARAMETER.sub(r"\1=...", _USER.sub("", text)) if "://" in text else text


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
        host = next((host for host in self._hosts if url.startswith(host)), None)
        return self._urls.get(url) or (url if host is None else self._hosts[host] + url[len(host) :])
