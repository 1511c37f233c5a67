PIVOT = "middle if middle > low else high"
WEIGHTS = "((scores - scores.max()) / temperature).exp().double()"
TOP_K = "is_left &= scores >= search(scores, torch.ones_like(weights), top_k)"
HAS_WALK = "if text and walk(automaton, state, text) is not None:"
EOS = "mask[self.eos_ids] = state in self.automaton.accepting"
MASKED = "logits.masked_fill(~mask, -torch.inf)"
ALLOWED = "allowed_by_trie(self.automaton, state, self.trie)"
BIAS = "torch.where(self.mask_after(output_token_ids), 0, -torch.inf)"

WRONG = {
    "measure": {
        "drops a tie with the pivot": ("scores >= pivot", "scores > pivot"),
        "counts the scores": ("weights.where(is_kept, 0).sum()", "is_kept.sum()"),
        "adds in float32": ("weights.where(is_kept, 0)", "weights.float().where(is_kept, 0)"),
        "pads with zeros": ("scores.where(~is_kept, -torch.inf)", "(scores * ~is_kept)"),
        "needs a dropped score": ("scores.where(~is_kept, -torch.inf)", "scores[~is_kept]"),
        "overwrites the scores": (
            "scores.where(~is_kept, -torch.inf)",
            "scores.masked_fill_(is_kept, -torch.inf)",
        ),
    },
    "search": {
        "must pass the goal": ("mass >= goal", "mass > goal"),
        "always takes the middle": (PIVOT, "middle"),
        "finds the middle in float64": (
            "middle = (low + high) / 2",
            "low = float(low)\n        middle = (low + float(high)) / 2",
        ),
        "steps down one score at a time": (PIVOT, "high"),
        "stops when the ends are close": ("while low < high:", "while high - low > 1e-4:"),
        "moves onto the pivot": ("high = greatest_dropped", "high = pivot"),
        "moves low onto the pivot": ("low = least_kept", "low = pivot"),
        "starts from zero": ("low = scores.min()", "low = scores.new_zeros(())"),
        "sorts": """
def search(scores, weights, goal):
    ranked, order = scores.sort(descending=True)
    return ranked[(weights[order].cumsum(0) < goal).sum().clamp(max=len(scores) - 1)]
""",
        "sorts in Python": """
def search(scores, weights, goal):
    for score in sorted(scores, reverse=True):
        if weights[scores >= score].sum() >= goal:
            break
    return score
""",
    },
    "cutoff_of": {
        "ignores the temperature": (WEIGHTS, "(scores - scores.max()).exp().double()"),
        "overflows": (WEIGHTS, "(scores / temperature).exp() / (scores / temperature).exp().max()"),
        "takes min_p as a probability": (WEIGHTS, "(scores / temperature).double().softmax(0)"),
        "does not renormalise": ("        weights = weights.where(is_left, 0)\n", ""),
        "takes top_p as the goal": ("top_p * float(weights.sum())", "top_p"),
        "lets top-k undo min-p": (TOP_K, TOP_K.replace("&=", "=")),
        "keeps the masked scores": ("    scores = scores[scores > -torch.inf]\n", ""),
        "applies a top_p of 1": ("if top_p < 1:", "if True:"),
        "must pass min_p": ("weights >= min_p", "weights > min_p"),
        "must pass a min_p that is on": ("weights >= min_p", "(weights > min_p) | (min_p == 0)"),
        "calls topk": (TOP_K, "is_left &= scores >= scores.topk(min(top_k, len(scores)))[0][-1]"),
    },
    "walk": {
        "takes state 0 for a failure": (HAS_WALK, "if text and walk(automaton, state, text):"),
        "allows tokens with no text": (HAS_WALK, HAS_WALK.replace("text and ", "")),
        "reads the first character": (HAS_WALK, "if text and text[0] in automaton.edges[state]:"),
        "wants an accepting state": (
            HAS_WALK,
            HAS_WALK.replace("is not None", "in automaton.accepting"),
        ),
        "looks ids up by text": ("allowed.append(token_id)", "allowed.append(texts.index(text))"),
        "stops where it is stuck": ("            return None\n", "            break\n"),
    },
    "allowed_by_trie": {
        "stays in one state": ("(child, edges[character])", "(child, state)"),
        "takes only the leaves": (
            "+= node.token_ids",
            "+= [] if node.children else node.token_ids",
        ),
        "takes one token of a node": ("+= node.token_ids", "+= node.token_ids[:1]"),
        "takes state 0 for a failure": ("if character in edges:", "if edges.get(character):"),
        "grows the trie's own lists": """
def allowed_by_trie(automaton, state, root):
    allowed = root.token_ids
    for character, child in root.children.items():
        if character in automaton.edges[state]:
            allowed += allowed_by_trie(automaton, automaton.edges[state][character], child)
    return allowed
""",
        "prunes nothing": """
def allowed_by_trie(automaton, state, root):
    allowed = [] if state is None else list(root.token_ids)
    for character, child in root.children.items():
        following = None if state is None else automaton.edges[state].get(character)
        allowed += allowed_by_trie(automaton, following, child)
    return allowed
""",
    },
    "constraint": {
        "never ends": (EOS, "pass"),
        "may always end": (EOS, "mask[self.eos_ids] = True"),
        "ends only when it must": (EOS, "mask[self.eos_ids] = not self.automaton.edges[state]"),
        "knows one EOS": (EOS, EOS.replace("eos_ids", "eos_ids[0]")),
        "reads the last token": ("in output_token_ids)", "in output_token_ids[-1:])"),
        "has no table": ("if state not in self.masks:", "if True:"),
        "takes state 0 for a failure": ("if state is None:", "if not state:"),
        "allows nothing after a bad draft": ("return torch.ones(", "return torch.zeros("),
        "multiplies by the mask": (MASKED, "logits * mask"),
        "leaves the mask on the CPU": (".to(logits.device)", ""),
        "adds a bias on the CPU": (MASKED, f"logits + {BIAS}"),
        "indexes by an empty tensor": (f"mask[{ALLOWED}]", f"mask[torch.tensor({ALLOWED})]"),
        "only discourages": (MASKED, "logits.masked_fill(~mask, -1e4)"),
        "inverts the table's mask": (MASKED, MASKED.replace("~mask", "mask.logical_not_()")),
        "remembers where it was": (
            "state = walk(self.automaton, 0, text)",
            "state = walk(self.automaton, getattr(self, 'at', 0), text[getattr(self, 'n', 0) :])\n"
            "        self.at = state or 0\n"
            "        self.n = len(text)",
        ),
    },
    "ahead_with_masks": {
        "launches past the limit": ("if step < max_tokens:", "if True:"),
        "loses the last token": ("return token_ids", "return token_ids[:-1]"),
        "masks by the newest token": ("mask_after(token_ids)", "mask_after(token_ids[-1:])"),
        "is in lockstep": """
def ahead_with_masks(gpu, max_tokens):
    token_ids = []
    for _ in range(max_tokens):
        gpu.forward()
        token_ids.append(gpu.sample(gpu.mask_after(token_ids)).result())
    return token_ids
""",
        "builds a mask before it collects": """
def ahead_with_masks(gpu, max_tokens):
    token_ids = []
    in_flight = None
    for _ in range(max_tokens):
        gpu.forward()
        following = gpu.sample(gpu.mask_after(token_ids))
        if in_flight:
            token_ids.append(in_flight.result())
        in_flight = following
    return [*token_ids, in_flight.result()]
""",
    },
}

RIGHT = {
    "measure": {
        "returns Python's numbers": """
def measure(scores, weights, pivot):
    kept = scores[scores >= pivot]
    dropped = scores[scores < pivot]
    least = kept.min().item() if len(kept) else torch.inf
    greatest = dropped.max().item() if len(dropped) else -torch.inf
    return weights[scores >= pivot].sum().item(), least, greatest
""",
    },
    "search": {
        "steps above the lower end": (PIVOT, "torch.maximum(middle, low.nextafter(high))"),
    },
    "cutoff_of": {
        "shortens the scores as it goes": """
def cutoff_of(scores, temperature, min_p, top_k, top_p):
    scores = scores[scores.isfinite()]
    probs = (scores.double() / temperature).softmax(0)
    scores = scores[probs >= min_p * probs.max()]
    if top_k:
        scores = scores[scores >= search(scores, torch.ones_like(scores).double(), top_k)]
    if top_p < 1:
        return search(scores, (scores.double() / temperature).softmax(0), top_p)
    return scores.min()
""",
    },
    "allowed_by_trie": {
        "recurses over the edges": """
def allowed_by_trie(automaton, state, root):
    allowed = list(root.token_ids)
    for character, following in automaton.edges[state].items():
        if character in root.children:
            allowed += allowed_by_trie(automaton, following, root.children[character])
    return allowed
""",
    },
    "constraint": {
        "masks in place": (MASKED, "logits.masked_fill_(~mask, -torch.inf)"),
        "moves a bias": (MASKED, f"logits + {BIAS}.to(logits)"),
        "masks on the CPU and moves back": (
            MASKED,
            "logits.cpu().masked_fill(~mask.cpu(), -torch.inf).to(logits.device)",
        ),
        "indexes by a mask on the CPU": (
            f"return {MASKED}",
            "logits[~self.mask_after(output_token_ids)] = -torch.inf\n        return logits",
        ),
        "copies the allowed logits": (
            f"return {MASKED}",
            "out = torch.full_like(logits, -torch.inf)\n"
            "        out[mask] = logits[mask]\n"
            "        return out",
        ),
    },
    "ahead_with_masks": {
        "begins each turn with the forward pass": """
def ahead_with_masks(gpu, max_tokens):
    token_ids = []
    in_flight = None
    for _ in range(max_tokens):
        gpu.forward()
        if in_flight:
            token_ids.append(in_flight.result())
        in_flight = gpu.sample(gpu.mask_after(token_ids))
    return [*token_ids, in_flight.result()]
""",
    },
}

HINTS = {
    "measure": {"adds in float32": "float64"},
    "search": {
        "moves onto the pivot": "move `high` onto the greatest dropped score",
        "moves low onto the pivot": "move `low` onto the least kept score",
        "always takes the middle": "adjacent float32 numbers",
        "finds the middle in float64": "keep both ends as tensors",
    },
    "cutoff_of": {"applies a top_p of 1": "A top_p of 1 is off", "must pass min_p": ">="},
    "constraint": {
        "leaves the mask on the CPU": ".to(logits.device)",
        "indexes by an empty tensor": "no token but EOS",
    },
}
