import torch

from minillm.course.traffic import Call, Traffic


def test_counts_bytes_and_allocations_but_not_views():
    x, out = torch.ones(4, 2), torch.empty(8)
    with Traffic() as traffic:
        flat = x.view(8)
        traffic.label("test", torch.gt)(flat, 0)
        torch.add(flat, flat, out=out)
    assert traffic.calls == [Call("gt", "test", 32, 8, 1), Call("add", "other", 64, 32, 0)]
