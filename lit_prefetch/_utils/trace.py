"""``Trace``: a timeline of loading, copying, waits and steps, in Chrome's format."""

import json
from collections import deque
from pathlib import Path

_MAX_SPANS = 500_000


class Trace:
    """Keeps the latest spans. Any thread may add one."""

    def __init__(self) -> None:
        self._spans: deque[tuple[str, str, float, float]] = deque(maxlen=_MAX_SPANS)

    def add(self, name: str, lane: str, start: float, end: float) -> None:
        self._spans.append((name, lane, start, end))

    def write(self, path: Path, rank: int) -> None:
        spans = list(self._spans)
        origin = min((start for _, _, start, _ in spans), default=0.0)
        lanes = {lane: number for number, lane in enumerate(sorted({lane for _, lane, _, _ in spans}), 1)}
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "thread_name", "pid": rank, "tid": number, "args": {"name": lane}}
            for lane, number in lanes.items()
        ]
        for name, lane, start, end in spans:
            begin = round((start - origin) * 1e6)
            finish = round((end - origin) * 1e6)
            events.append(
                {"ph": "X", "name": name, "pid": rank, "tid": lanes[lane], "ts": begin, "dur": finish - begin}
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
