"""Resume a ``Mixture``, whose weights may have changed. The state dict is described in ``docs/formats.md``."""

import ast
import re
from typing import Any

from lit_prefetch._loader.cursor_resume import CursorResume, SourceIdentity
from lit_prefetch._loader.cursor_source import CursorSource
from lit_prefetch._utils.errors import warn
from lit_prefetch.samplers.mixture import Mixture, blend_of
from lit_prefetch.samplers.phases import Blend, Phase, Phases

# A state dict holds the mixture's arguments only as part of its name.
_NAME = re.compile(
    r"\w+\(weights=(?P<weights>\{.*?\}), samplers=(?P<samplers>.*), "
    r"keep_order=(?P<keep_order>True|False), steps_per_epoch=(?P<steps_per_epoch>\d+|None)\)"
)


class MixtureResume(CursorResume):
    def __init__(self, source: CursorSource, mixture: Mixture) -> None:
        super().__init__(source)
        self._mixture = mixture

    def state_dict_at(self, state: object, epoch: int) -> dict[str, Any]:
        stored = super().state_dict_at(state, epoch)
        phases = self._source.progress.phase_log.phases.going_on(
            blend_of(self._mixture), stored["epoch"], stored["step"]
        )
        if phases.ended:
            stored["phases"] = tuple({**phase.blend._asdict(), "end": phase.end} for phase in phases.ended)
        return stored

    def _take_sampler(self, stored: dict[str, Any], now: SourceIdentity) -> bool:
        before = _NAME.fullmatch(stored["sampler"])
        present = _NAME.fullmatch(now.sampler)
        if before is None or present is None:
            self._source.progress.phase_log.phases = Phases()
            return super()._take_sampler(stored, now)
        blend = Blend(*(ast.literal_eval(before[field]) for field in Blend._fields))
        ended = []
        for phase in stored.get("phases", ()):
            ended.append(Phase(Blend(*(phase[field] for field in Blend._fields)), phase["end"]))
        self._source.progress.phase_log.phases = Phases(tuple(ended), blend)
        if before["samplers"] != present["samplers"]:
            return False
        if stored["sampler"] != now.sampler:
            warn(
                f"Since the checkpoint, the mixture has changed from {_describe(blend)} to "
                f"{_describe(blend_of(self._mixture))}. Each source goes on from where it was."
            )
        return True


def _describe(blend: Blend) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in blend._asdict().items())
    return f"({arguments})"
