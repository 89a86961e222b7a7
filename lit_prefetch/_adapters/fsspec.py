"""fsspec's file systems, and the libraries behind them: aiohttp, botocore and gcsfs."""

from collections.abc import Mapping
from typing import Any

# The keys under which file systems give something that changes with a file's content. The best come first.
_VERSION_KEYS = "ETag etag generation Last-Modified LastModified last_modified mtime updated created".split()


def file_system(url: str, storage_options: Mapping[str, Any], connections: int) -> Any:
    """Return a new file system for the URL. It caches no listing, and leaves retrying to us."""
    from fsspec.core import url_to_fs

    options = {"skip_instance_cache": True, "use_listings_cache": False, **storage_options}
    is_s3 = url.rpartition("://")[0] in ("s3", "s3a")
    if is_s3:
        ours = {"max_pool_connections": connections, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | options.get("config_kwargs", {})
    system, _ = url_to_fs(url, **options)
    if is_s3:
        system.retries = 1
    return system


def file_version(info: Mapping[str, Any]) -> str:
    """Return the version in a file's ``info``, or an empty string if it has none."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def http_status(error: BaseException) -> int | None:
    """Return the HTTP error status that ``error`` carries, if any."""
    candidates = []
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        candidates.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    # Elsewhere `code` is not the store's answer: aiohttp gives 400 to a body that is cut short.
    if type(error).__module__.startswith("gcsfs"):
        candidates.append(getattr(error, "code", None))
    candidates += [getattr(error, "status", None), getattr(error, "status_code", None)]
    return next((status for status in candidates if isinstance(status, int) and status >= 400), None)


def is_about_credentials(error: BaseException) -> bool:
    return "Credential" in type(error).__name__
