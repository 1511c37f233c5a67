"""lm-evaluation-harness on a small task: through `minillm serve`, and through transformers.

It needs `pip install 'lm-eval[api,hf]'`, and fails if a log-likelihood differs by over 1e-3.
"""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

from minillm.bench.record import Record
from minillm.course.server_process import ServerProcess
from minillm.flags import DEFAULT_MODEL

TOLERANCE = 1e-3
QUESTIONS = [  # the first choice is the right one
    ("The capital of France is", ["Paris", "Berlin", "a small village in the Alps"]),
    ("Water freezes at zero degrees", ["Celsius", "north", "of separation, they say"]),
    ("1, 2, 3, 4,", ["5, 6", "9", "twelve"]),
    ("A giraffe 🦒 has a long", ["neck", "🚂", "wheelbase"]),
    ("„Guten Morgen“ is a greeting in", ["German", "日本語", "Portuguese"]),
    ("def add(a, b):\n    return a", ["+ b", "- b", "and nothing else\n"]),
    ("It rained all day. " * 60 + "The streets were", ["wet", "dry", "made of cheese"]),
]


def make_task(folder: str) -> dict[str, Any]:
    path = Path(folder, "questions.jsonl")
    path.write_text("".join(json.dumps({"text": t, "choices": c}) + "\n" for t, c in QUESTIONS))
    return {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": folder},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def evaluate(backend: str, **arguments: str) -> list[tuple[float, bool]]:
    """For each choice, its log-likelihood and whether greedy decoding would write it."""
    with tempfile.TemporaryDirectory() as folder:
        results = importlib.import_module("lm_eval").simple_evaluate(
            backend, arguments, tasks=[make_task(folder)], batch_size=8, device="cpu"
        )
    return [each for sample in results["samples"]["questions"] for each in sample["filtered_resps"]]


def main() -> None:
    with ServerProcess(DEFAULT_MODEL, "--dtype", "float32") as server:
        url = f"{server.url}/v1/completions"
        ours = evaluate("local-completions", model=DEFAULT_MODEL, base_url=url)
    pairs = list(zip(ours, evaluate("hf", pretrained=DEFAULT_MODEL, dtype="float32"), strict=True))
    difference = max(abs(a[0] - b[0]) for a, b in pairs)
    greedy_agrees = all(a[1] == b[1] for a, b in pairs)
    Record("lm_eval").add(
        lm_eval=importlib.import_module("lm_eval").__version__,
        choices=len(pairs),
        largest_difference=difference,
        greedy_agrees=greedy_agrees,
    )
    if difference > TOLERANCE or not greedy_agrees:
        raise SystemExit("the server and transformers disagree")


if __name__ == "__main__":
    main()
