"""fsspec's file systems, and the libraries behind them: aiohttp, botocore, gcsfs and huggingface_hub."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

MOST_CONNECTIONS = 64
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


class Refusal(NamedTuple):
    """What a store answered, as far as its library's error shows."""

    status: int
    # The value of the header `Retry-After`.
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


def file_system(url: str, storage_options: Mapping[str, Any]) -> Any:
    """Return a new file system for the URL. It caches no listing, and leaves retrying to us."""
    from fsspec.core import url_to_fs

    options = {"skip_instance_cache": True, "use_listings_cache": False, **storage_options}
    is_s3 = url.startswith(("s3://", "s3a://"))
    if is_s3:
        ours = {"max_pool_connections": MOST_CONNECTIONS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | options.get("config_kwargs", {})
    system, _ = url_to_fs(url, **options)
    if is_s3:
        system.retries = 1
    return system


def fresh_info(system: Any, path: str) -> Any:
    """Return a blocking file system's ``info``, and not what it remembers of the file."""
    if has_protocol(system, "hf"):  # It keeps listings whatever it is told, and drops `blob_id` unless expanded.
        return system.info(path, refresh=True, expand_info=True)
    return system.info(path)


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
    return Refusal(status, headers.get("retry-after") if headers else None, says_transient)


def is_permanent(error: BaseException) -> bool:
    """Whether an error with no status is about credentials, or a loop of redirects."""
    name = type(error).__name__
    return "Credential" in name or name in ("TooManyRedirects", "ProfileNotFound", "ParamValidationError")
