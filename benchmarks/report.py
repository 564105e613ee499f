"""Writing the tables that the book's appendices include."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from cpuinfo import get_cpu_info

RESULTS = Path(__file__).parent / "results"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table with all columns but the first aligned to the right."""
    rule = [":--"] + ["--:"] * (len(header) - 1)
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *rows)
    )


def machine(*packages: str) -> str:
    """A sentence that names this machine and the versions of `packages`."""
    cpu = get_cpu_info()
    software = ", ".join(f"{name} {version(name)}" for name in packages)
    return (
        f"Measured on {cpu['count']} cores ({cpu['brand_raw']}, {cpu['arch']}), "
        f"with Python {platform.python_version()}, {software}."
    )


def write(name: str, *paragraphs: str) -> None:
    """Replace `results/NAME.md`, and print it."""
    text = "\n\n".join(paragraphs) + "\n"
    (RESULTS / f"{name}.md").write_text(text, encoding="utf-8")
    print(text)
