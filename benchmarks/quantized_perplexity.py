"""The perplexity of the real SmolLM2 models in each quantised form, on this machine's products.

The text is that of `benchmarks.fp8_perplexity`. "int8, weights only" is the definition of int8,
which a GPU's products compute. A CPU also rounds the activations of int8, and a GPU those of FP8.
"""

import argparse
from typing import Any

import torch.nn.functional as F

from benchmarks.fp8_perplexity import LENGTH, measure_perplexity
from minillm import LLM
from minillm.bench.record import Record

MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
FORMS: dict[str, dict[str, Any]] = {
    "16 bits": {},
    "fp8": {"quantization": "fp8"},
    "int8": {"quantization": "int8"},
    "int8, weights only": {"quantization": "int8", "ops": {"linear": F.linear}},
    "int4": {"quantization": "int4"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the recording")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--forms", nargs="+", default=FORMS, choices=FORMS)
    args = parser.parse_args()
    record = Record(args.name)
    for model in args.models:
        for form in args.forms:
            with LLM(model, max_model_len=LENGTH, max_num_seqs=8, **FORMS[form]) as llm:
                record.add(model=model, form=form, **measure_perplexity(llm))


if __name__ == "__main__":
    main()
