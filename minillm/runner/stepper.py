"""Runs a model's steps: from a graph where one fits, otherwise eagerly."""

from minillm.progress import progress_bar
from minillm.runner.graphs import Graph, batch_sizes, capture
from minillm.runner.inputs import GraphShape, Span, pack_inputs
from minillm.runner.shared_prefix import FEWEST_SEQS
from minillm.runner.step import Step, StepResult
from minillm.runner.transfer import upload

# A short prefill is bound by launches too. A longer one keeps the device busy without a graph.
PREFILL_TOKENS = 64, 128, 256, 384, 512, 768, 1024
PREFILL_SEQS = 32, 256
PREFILL_CONTEXT = 16_384  # such a graph cannot split a decode's keys, which longer ones need


def prefill_shapes(most_seqs: int) -> list[GraphShape]:
    """Each sequence costs a row of logits, so an engine that is nearly idle has its own set."""
    sizes = sorted({min(size, most_seqs) for size in PREFILL_SEQS})
    return [GraphShape(n, 1, tokens) for n in sizes for tokens in PREFILL_TOKENS if tokens >= n]


class Stepper:
    def __init__(self, step: Step, widths: dict[int, int]) -> None:
        """`widths` maps each number of tokens that a decode may have to the largest such batch."""
        self.step, self.widths = step, widths
        self.graphs: dict[GraphShape, Graph] = {}  # the cheapest first

    def capture_graphs(self, decode_only: bool) -> None:
        shapes = [GraphShape(n, w) for w, most in self.widths.items() for n in batch_sizes(most)]
        if not decode_only:
            sizes = [size for size in batch_sizes(self.widths[1]) if size >= FEWEST_SEQS]
            shapes += [GraphShape(size, 1, shares_prefix=True) for size in sizes]
            shapes += prefill_shapes(self.widths[1])
        # Largest first, so that the others fit in the memory that it leaves.
        shapes.sort(key=lambda shape: -shape.num_tokens)
        graphs = capture(self.step, progress_bar(shapes, desc="Capturing graphs", leave=False))
        self.graphs = dict(
            sorted(graphs.items(), key=lambda g: (g[0].prefill_tokens, g[0].num_seqs))
        )

    def warm_up(self) -> None:
        """Compile what only eager steps use, so that no request waits for it."""
        state = self.step.state
        state.count_tokens([state.spare_row], self.step.ops)
        lengths = [max(self.widths) + 2]
        if self.step.drafts_only:  # which has no prefill graphs to compile the longer products
            lengths += [min(PREFILL_TOKENS), max(PREFILL_TOKENS)]
        for length in lengths:
            end = min(length, state.tokens.shape[1] - 1)
            self.run_eagerly([(state.spare_row, 0, end, 0)], width=1, shared_len=0)

    def run(self, spans: list[Span], shared_len: int = 0) -> StepResult:
        """Spans of few tokens should come first, where the decode kernel takes them."""
        counts, widest = [end - start for _, start, end, _ in spans], max(self.widths)
        width = widest if any(1 < count <= widest for count in set(counts)) else 1
        is_decode, shares_prefix = max(counts) <= width, shared_len > 0
        for shape, graph in self.graphs.items():
            if shape.prefill_tokens:  # it has a logits row for each sequence, so none for drafts
                fits = sum(counts) <= shape.num_tokens and all(
                    end <= PREFILL_CONTEXT and sampled <= 1 for _, _, end, sampled in spans
                )
            else:
                fits = is_decode and (shape.width, shape.shares_prefix) == (width, shares_prefix)
            if fits and len(spans) <= shape.num_seqs:
                spare_row = self.step.state.spare_row
                return graph.replay(pack_inputs(spans, shape.width, spare_row, shape, shared_len))
        return self.run_eagerly(spans, width, shared_len)

    def run_eagerly(self, spans: list[Span], width: int, shared_len: int) -> StepResult:
        state = self.step.state
        inputs = pack_inputs(spans, width, state.spare_row, None, shared_len)
        return self.step(inputs, inputs.unpack(upload(inputs.packed, state.device)))

    def close(self) -> None:
        """Empties the containers in place, since a traceback's frames may refer to them too."""
        self.graphs.clear()
        self.step.caches.clear()
        self.step.model.layers.clear()
        for holder in (self.step.model, self.step.state):
            vars(holder).clear()
