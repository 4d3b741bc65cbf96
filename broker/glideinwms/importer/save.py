"""Writes an import's files atomically, since a daemon may reload at any time."""

from collections.abc import Mapping
from pathlib import Path


def save(files: Mapping[str, str], folder: Path) -> None:
    """Unchanged files are not touched, and no file is replaced before all new ones are on disk."""
    partials: dict[Path, Path] = {}
    try:
        for name, text in files.items():
            path, content = folder / name, text.encode()
            if not path.is_file() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                partials[path] = path.with_name(f".{path.name}.partial")
                partials[path].write_bytes(content)
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
