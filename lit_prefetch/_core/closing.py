"""Close an iterator or a loader that may have nothing to close."""


def close(thing: object) -> None:
    if (method := getattr(thing, "close", None)) is not None:
        method()
