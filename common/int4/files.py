"""Reading and writing safetensors and JSON files. Nothing is ever unpickled."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new."""
    path = path.resolve()  # Write through a link, and keep the link.
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a .safetensors file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder) / path.name
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # safetensors makes its files private.
        draft.replace(path)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in a file, which are mapped and not copied, and its metadata."""
    with path.open("rb") as stream:
        start = stream.read(16)
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            return tensors, file.metadata() or {}
    except SafetensorError as error:
        if start.startswith(b"version https:"):
            cause = "is a Git LFS pointer. Fetch the weights with `git lfs pull`"
        elif len(start) > 8 and start[8:9] != b"{":
            cause = "is not a safetensors file"
        else:
            size = path.stat().st_size
            cause = f"is truncated or damaged, at {size:,} bytes. Copy it again"
        raise ValueError(f"{path.name} {cause}. ({error})") from None


def read_shards(folder: Path) -> dict[str, Tensor]:
    """The tensors of a Hugging Face folder, from one file or from an index of many."""
    indexes = sorted(folder.glob("[!.]*.safetensors.index.json"))
    found = indexes or sorted(folder.glob("[!.]*.safetensors"))
    if not found:
        raise ValueError(
            "There is no .safetensors file. Weights in .bin or .pt files are not read, "
            "since loading a pickle can run any code."
        )
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"Expected one file or one index, but found {names}.")
    if not indexes:
        return read_tensors(found[0])[0]

    index = read_json(indexes[0])["weight_map"]
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(index.values())):
        if Path(shard).name != shard or not (folder / shard).is_file():
            raise ValueError(f"The index names {shard}, which is not in the folder.")
        held, _ = read_tensors(folder / shard)
        tensors |= {name: held[name] for name in held if index.get(name) == shard}
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is truncated or is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must hold one JSON object.")
    return content
