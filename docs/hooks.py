"""Hooks of `make docs`. The site is laid out as the repository is, so that one link works in both."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    site = Files(file for file in files if file.src_dir != config.docs_dir)
    for path in (*ROOT.glob("*.md"), ROOT / "NOTICE", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/*.png")):
        site.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    for path in ROOT.glob("examples/**/*.py"):
        name = path.relative_to(ROOT).as_posix()
        page = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
        site.append(File.generated(config, f"{name}.md", content=page, inclusion=InclusionLevel.NOT_IN_NAV))
    return site


def on_page_markdown(markdown, **_):
    """A link to a script leads to its page."""
    return re.sub(r"(\]\([\w./]+\.py)\)", r"\1.md)", markdown)


class AssignedDocstrings(griffe.Extension):
    """The reference is made without running the code, and so misses `__doc__ = Base.__doc__`."""

    def on_class(self, *, cls, **_):
        if "__doc__" in cls.members:
            cls.docstring = cls.resolved_bases[0].docstring
