import psutil
import pytest

from lit_prefetch._utils.limits import available_memory

V1 = "4:memory:/job"
V2 = "0::/job/step"


@pytest.mark.parametrize(
    ("member", "files", "room"),
    [
        (V2, {"job/step/memory.max": "1000", "job/step/memory.current": "300"}, 700),
        (V2, {"job/memory.max": "1000", "job/memory.current": "900", "job/step/memory.max": "max"}, 100),
        (V2, {"job/memory.max": "1000", "job/memory.high": "500", "job/memory.current": "300"}, 200),
        (V2, {"job/memory.max": "1000", "job/memory.current": "900", "job/memory.stat": "inactive_file 400"}, 500),
        (V2, {"job/memory.max": "1000", "job/memory.current": "1200"}, 0),
        (V1, {"memory/job/memory.limit_in_bytes": "1000", "memory/job/memory.usage_in_bytes": "250"}, 750),
    ],
)
def test_a_cgroups_limit(tmp_path, member, files, room):
    for name, text in {"member": member, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path, tmp_path / "member") == room


def test_without_a_limit_it_is_the_machines(tmp_path):
    assert 0 < available_memory(tmp_path, tmp_path / "member") <= psutil.virtual_memory().total
