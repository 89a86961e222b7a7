"""Where Linux keeps the limits of this process's control groups."""

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cgroup_folders(controller: str, root: Path = ROOT, membership: Path = MEMBERSHIP) -> set[Path]:
    """Return the folders of this process's cgroup (v1 or v2) and of those above it. Some may not exist."""
    folders = {root, root / controller}
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        lines = []
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            base = root / controller if controllers else root
            own = Path(name.lstrip("/"))
            folders.update(base / part for part in (own, *own.parents))
    return folders
