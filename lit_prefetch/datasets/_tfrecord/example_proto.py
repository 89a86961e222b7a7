"""Parse TensorFlow's Example and SequenceExample with protobuf alone.

The schema is built at run time: generated code would tie us to a narrow range of protobuf versions.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from lit_prefetch._utils.errors import DataError

# Each message's fields as (name, number, type, repeated). On the wire an Example is a SequenceExample
# with a context alone, and a map is a list of entries, so one message reads both.
_SCHEMA = {
    "Bytes": [("value", 1, "bytes", True)],
    "Floats": [("value", 1, "float", True)],
    "Ints": [("value", 1, "int64", True)],
    "Feature": [("bytes", 1, "Bytes", False), ("floats", 2, "Floats", False), ("ints", 3, "Ints", False)],
    "FeatureEntry": [("key", 1, "string", False), ("value", 2, "Feature", False)],
    "Features": [("entry", 1, "FeatureEntry", True)],
    "Steps": [("step", 1, "Feature", True)],
    "StepsEntry": [("key", 1, "string", False), ("value", 2, "Steps", False)],
    "Sequences": [("entry", 1, "StepsEntry", True)],
    "Record": [("context", 1, "Features", False), ("sequences", 2, "Sequences", False)],
}


@cache
def _protobuf() -> tuple[Any, type[Exception]]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from google.protobuf.message import DecodeError

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="record.proto", package="lit_prefetch", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind, repeated in fields:
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=number, label=label)
            if kind in _SCHEMA:
                added.type = field.TYPE_MESSAGE
                added.type_name = f".lit_prefetch.{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("lit_prefetch.Record")), DecodeError


def value_of(feature: Any) -> Any:
    """An int64 array, a float32 array, or a list of bytes."""
    if feature.HasField("ints"):
        return np.array(feature.ints.value[:], np.int64)
    if feature.HasField("floats"):
        return np.array(feature.floats.value[:], np.float32)
    return list(feature.bytes.value)


def _record(payload: bytes | memoryview, where: Callable[[], str]) -> Any:
    record_class, decode_error = _protobuf()
    try:
        return record_class.FromString(payload)
    except (decode_error, UnicodeDecodeError):
        raise DataError(f"{where()} is not an Example or SequenceExample; read it with TFRecords.payload") from None


def features_of(payload: bytes | memoryview, where: Callable[[], str]) -> dict[str, Any]:
    """A record's features by name, still as messages. ``where`` names the record, in an error."""
    return {entry.key: entry.value for entry in _record(payload, where).context.entry}


def parse(payload: bytes | memoryview, where: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A record's features and its feature lists, by name, still as messages."""
    record = _record(payload, lambda: where)
    return (
        {entry.key: entry.value for entry in record.context.entry},
        {entry.key: entry.value.step for entry in record.sequences.entry},
    )
