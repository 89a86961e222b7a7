"""fsspec's file systems, and the libraries behind them: aiohttp, botocore, gcsfs and huggingface_hub."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

MAX_CONNECTIONS = 64
# The keys under which file systems give something that changes with a file's content. The best come first.
_VERSION_KEYS = (
    "ETag etag generation blob_id xet_hash Last-Modified LastModified last_modified mtime updated created CRC"
).split()
# S3 gives these with the status 400 or 403. botocore's own retry rules count them as transient.
_TRANSIENT_S3_CODES = {
    "RequestTimeout",
    "RequestTimeoutException",
    "PriorRequestNotComplete",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "RequestThrottled",
    "RequestLimitExceeded",
    "BandwidthLimitExceeded",
}

# For each file system of the Hub: a file's `info`, by its path and the ETag of its download.
_hub_files: WeakKeyDictionary[Any, dict[tuple[str, str | None], Any]] = WeakKeyDictionary()


class Refusal(NamedTuple):
    """What a store answered, as far as its library's error shows."""

    status: int
    # The value of the header `Retry-After`, or the seconds that a `RateLimit` header gives.
    retry_after: str | None = None
    # Whether the answer says that it is transient, whatever its status.
    says_transient: bool = False


def file_system_class(protocol: str) -> Any:
    from fsspec import get_filesystem_class

    return get_filesystem_class(protocol)


def has_protocol(system: object, protocol: str) -> bool:
    protocols = getattr(system, "protocol", ())
    return protocol in ([protocols] if isinstance(protocols, str) else protocols)


def can_wrap(protocol: str) -> bool:
    """Whether this file system can lie on another, as ``zip`` and ``simplecache`` do in a ``::`` chain."""
    from fsspec import available_protocols
    from fsspec.registry import registry

    if protocol not in registry and protocol not in available_protocols():
        return False
    bases = file_system_class(protocol).__mro__
    return any({"fo", "target_protocol"} & set(inspect.signature(base.__init__).parameters) for base in bases)


def settings_in_environment() -> list[tuple[str, str]]:
    """Return the variables from which a file system takes its endpoint and credentials when it is made."""
    return sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "AZURE_", "GOOGLE_", "STORAGE_")))


def file_system(url: str, storage_options: Mapping[str, Any], timeout: float | None) -> Any:
    """Return a new file system for the URL. It caches no listing, and leaves retrying to us.

    ``timeout`` is for each request of a listing, which only the file system sees one by one.
    """
    from fsspec.core import url_to_fs

    options = {"skip_instance_cache": True, "use_listings_cache": False, **storage_options}
    is_s3 = url.startswith(("s3://", "s3a://"))
    if is_s3:
        ours: dict[str, Any] = {"max_pool_connections": MAX_CONNECTIONS, "retries": {"total_max_attempts": 1}}
        if timeout is not None:
            ours["read_timeout"] = timeout
        options["config_kwargs"] = ours | options.get("config_kwargs", {})
    elif url.startswith(("gs://", "gcs://")):
        options.setdefault("requests_timeout", timeout)
    system, _ = url_to_fs(url, **options)
    if is_s3:
        system.retries = 1
    return system


def _hub_info(system: Any, path: str) -> Any:
    """The Hub allows 500 calls of its API in five minutes. The head of a download is not one, and shows a change."""
    from huggingface_hub import get_hf_file_metadata

    tag = get_hf_file_metadata(system.url(path), token=system.token).etag
    known = _hub_files.setdefault(system, {})
    if (path, tag) not in known:
        info = system.info(path)
        if tag not in (info.get("blob_id"), (info.get("lfs") or {}).get("sha256"), info.get("xet_hash")):
            # It keeps listings whatever it is told, and drops `blob_id` unless expanded.
            info = system.info(path, refresh=True, expand_info=True)
        known[path, tag] = info
    return known[path, tag]


def fresh_info(system: Any, path: str) -> Any:
    """Return a blocking file system's ``info``, and not what it remembers of the file."""
    return _hub_info(system, path) if has_protocol(system, "hf") else system.info(path)


def file_version(info: Mapping[str, Any]) -> str:
    """Return the version in a file's ``info``, or an empty string if it has none."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def refusal_in(error: BaseException) -> Refusal | None:
    """Return the store's answer, if ``error`` carries one."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        about = response.get("ResponseMetadata", {})
        is_transient = response.get("Error", {}).get("Code") in _TRANSIENT_S3_CODES
        return _refusal(about.get("HTTPStatusCode"), about.get("HTTPHeaders"), is_transient)
    if hasattr(response, "status_code"):  # requests, httpx and Azure
        return _refusal(getattr(response, "status_code", None), getattr(response, "headers", None))
    if type(error).__module__.startswith("gcsfs"):  # Elsewhere `code` is no status: aiohttp has 400 for a short body.
        return _refusal(getattr(error, "code", None), None)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return Refusal(403)
    status = getattr(error, "status", None) or getattr(error, "status_code", None)
    return _refusal(status, getattr(error, "headers", None))


def _refusal(status: object, headers: Mapping[str, str] | None, says_transient: bool = False) -> Refusal | None:
    if not isinstance(status, int) or status < 300:
        return None
    headers = headers or {}
    # As in `RateLimit: "api";r=0;t=55`: no request is left, and the quota is renewed in 55 seconds.
    used_up = re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit") or "") if status == 429 else []
    return Refusal(status, headers.get("retry-after") or max(used_up, key=int, default=None), says_transient)


def is_permanent(error: BaseException) -> bool:
    """Whether an error with no status is about credentials, or a loop of redirects."""
    name = type(error).__name__
    return "Credential" in name or name in ("TooManyRedirects", "ProfileNotFound", "ParamValidationError")
