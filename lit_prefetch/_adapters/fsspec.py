"""The errors of the libraries behind fsspec's file systems: aiohttp, botocore and gcsfs."""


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
