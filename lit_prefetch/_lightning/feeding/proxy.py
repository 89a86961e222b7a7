"""The object that the trainer, and so the user, holds in place of each loader."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

from lit_prefetch._lightning.feeding.feed import Feed
from lit_prefetch._prefetch.source import Capabilities
from lit_prefetch._user_loader.replay.own_state import AnyReplay
from lit_prefetch.images._fusing.loader_fusing import FusingSource


@dataclass(eq=False)
class Wrapped:
    """A loader of this run. It gets its feed once the trainer has put it in a loop."""

    loader: Iterable[Any]
    source: FusingSource
    # As of the wrapping.
    capabilities: Capabilities
    iterate: Callable[["Wrapped"], Iterator[Any]]
    feed: Feed | None = None
    # With `resume=True`, for a user's train loader.
    replay: AnyReplay | None = None


def _itself(loader: object) -> object:
    return loader


class _Proxy:
    """Attributes that are read, written or deleted, and ``isinstance`` go through to the loader."""

    reads_ahead = True
    _wrapped: Wrapped

    def __init__(self, wrapped: Wrapped) -> None:
        vars(self)["_wrapped"] = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped.loader)

    def __getattr__(self, name: str) -> Any:
        feed = self._wrapped.feed
        if name == "batch_sampler" and feed is not None and feed.index_record is not None:
            return feed.index_record
        return getattr(self._wrapped.loader, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped.loader, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._wrapped.loader, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _itself, (self._wrapped.loader,)

    def __len__(self) -> int:
        length = None if self._wrapped.feed is None else self._wrapped.feed.length
        return len(cast(Sized, self._wrapped.loader)) if length is None else length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._wrapped.iterate(self._wrapped)


class _StatefulProxy(_Proxy):
    """Lightning looks for these two on the class, and a stateless loader must not seem to have them."""

    def state_dict(self) -> Any:
        feed = self._wrapped.feed
        if feed is None or feed.trained is None:
            return cast(Any, self._wrapped.loader).state_dict()
        return feed.trained.state_dict()

    def load_state_dict(self, state: object) -> None:
        self._wrapped.source.resumable().load_state_dict(state)


def proxy_for(wrapped: Wrapped) -> Iterable[Any]:
    return _StatefulProxy(wrapped) if wrapped.capabilities.stateful else _Proxy(wrapped)


def behind(loader: object) -> Wrapped | None:
    # Not `isinstance`, which a proxy passes on to its loader.
    return cast(_Proxy, loader)._wrapped if issubclass(type(loader), _Proxy) else None


def feed_behind(loader: object) -> Feed | None:
    wrapped = behind(loader)
    return None if wrapped is None else wrapped.feed


def unwrap(loader: Iterable[Any]) -> Iterable[Any]:
    wrapped = behind(loader)
    return loader if wrapped is None else wrapped.loader
