"""The usual ways in which a model's folder is wrong, each told by its cause."""

import os
from pathlib import Path

OTHER_FORMATS = (".bin", ".gguf", ".pth")


def check_folder(folder: Path, weights: bool) -> None:
    for path in sorted(folder.iterdir()):
        is_needed = path.suffix in (".json", ".jinja") or (
            weights and path.suffix == ".safetensors"
        )
        if is_needed and not path.exists():
            raise FileNotFoundError(
                f"{path} is a link to {os.readlink(path)}, which is not there. "
                "Copy a folder of the hub's cache with `cp -rL`, which follows links"
            )
        if is_needed and is_lfs_pointer(path):
            raise ValueError(f"{path} is only Git LFS's pointer to the file: run `git lfs pull`")
    others = [kind for kind in OTHER_FORMATS if any(folder.glob(f"*{kind}"))]
    if weights and others and not any(folder.glob("*.safetensors")):
        raise FileNotFoundError(
            f"{folder} has {others[0]} files, but minillm reads only safetensors"
        )
    if not (folder / "config.json").exists():
        inner = [*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")]
        hint = f". Did you mean {inner[0].parent}?" if inner else ""
        raise FileNotFoundError(f"{folder} has no config.json{hint}")


def is_lfs_pointer(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size < 1024
    return is_small and path.read_bytes().startswith(b"version https://git-lfs")
