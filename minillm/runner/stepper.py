"""Runs a model's steps: from a graph where one fits, otherwise eagerly."""

from minillm.progress import progress_bar
from minillm.runner.graphs import Graph, batch_sizes, capture
from minillm.runner.inputs import GraphShape, Span, pack_inputs
from minillm.runner.step import Step, StepResult
from minillm.runner.transfer import upload


class Stepper:
    def __init__(self, step: Step, widths: dict[int, int]) -> None:
        """`widths` maps each number of tokens that a decode may have to the largest such batch."""
        self.step, self.widths = step, widths
        self.graphs: dict[GraphShape, Graph] = {}

    def capture_graphs(self) -> None:
        shapes = [GraphShape(n, w) for w, most in self.widths.items() for n in batch_sizes(most)]
        # Largest first, so that the others fit in the memory that it leaves.
        shapes.sort(key=lambda shape: -shape.num_seqs * shape.width)
        graphs = capture(self.step, progress_bar(shapes, desc="Capturing graphs", leave=False))
        self.graphs = dict(sorted(graphs.items()))

    def warm_up(self) -> None:
        """Compile what only eager steps use, so that no request waits for it."""
        state = self.step.state
        state.count_tokens([state.spare_row], self.step.model.ops)
        length = min(max(self.widths) + 1, state.tokens.shape[1] - 1)
        self.run([(state.spare_row, 0, length, 0)], eager=True)

    def run(self, spans: list[Span], eager: bool = False) -> StepResult:
        """Spans of few tokens should come first, where the decode kernel takes them."""
        state, widest = self.step.state, max(self.widths)
        counts = {end - start for _, start, end, _ in spans}
        width = widest if any(1 < count <= widest for count in counts) else 1
        if not eager and max(counts) <= width:
            for shape, graph in self.graphs.items():
                if shape.width == width and shape.num_seqs >= len(spans):
                    return graph.replay(pack_inputs(spans, width, state.spare_row, shape))
        inputs = pack_inputs(spans, width, state.spare_row)
        return self.step(inputs, inputs.unpack(upload(inputs.packed, state.device)))
