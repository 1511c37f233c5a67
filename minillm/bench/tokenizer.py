"""The tokenizer for the workloads that make text. A shape has none, so it borrows one."""

import shutil
from pathlib import Path
from typing import Any

from minillm.model.files import find_tokenizer, has_tokenizer, read_json
from minillm.validation import check_int

TOKENIZER_FILES = {
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
}
LEAST_COVERAGE = 0.9  # models pad their vocabulary, so a few ids have no token


def require_tokenizer(workload: str, model: Path, options: dict[str, Any]) -> None:
    if options.get("skip_tokenizer_init"):
        raise ValueError(f"{workload} needs a tokenizer, but --options has skip_tokenizer_init")
    if not has_tokenizer(model):
        raise ValueError(
            f"{workload} needs a tokenizer, and this model has none: "
            "give --tokenizer a Hugging Face name or a folder"
        )


def with_tokenizer(model: Path, tokenizer: str, folder: Path) -> Path:
    """Makes `folder` a model with this tokenizer. Every engine can load that."""
    source = find_tokenizer(tokenizer, option="--tokenizer")
    check_coverage(source / "tokenizer.json", model / "config.json")
    paths = [path for path in model.iterdir() if path.name not in TOKENIZER_FILES]
    paths += [path for path in source.iterdir() if path.name in TOKENIZER_FILES]
    folder.mkdir()
    for path in paths:
        link_or_copy(path, folder / path.name)
    return folder


def link_or_copy(source: Path, target: Path) -> None:
    """A link spares copying the weights, but Windows allows one only in Developer Mode."""
    try:
        target.symlink_to(source.resolve())
    except OSError:
        copy = shutil.copytree if source.is_dir() else shutil.copyfile
        copy(source, target)


def check_coverage(tokenizer_path: Path, config_path: Path) -> None:
    """An id with no token costs nothing to decode, so too small a tokenizer would look fast."""
    tokenizer = read_json(tokenizer_path)
    known = len(tokenizer.get("model", {}).get("vocab", []))
    known += len(tokenizer.get("added_tokens", []))
    vocab_size: Any = read_json(config_path).get("vocab_size")
    check_int("vocab_size in config.json", vocab_size, 1)
    if known < LEAST_COVERAGE * vocab_size:
        raise ValueError(
            f"--tokenizer has about {known:,} tokens, too few for a model with {vocab_size:,}"
        )
