"""One rank's bad input is one clear error on every rank, and the group goes on working."""

import re
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from nimble_moe import Config, Dispatcher, NimbleError, all_to_all, all_to_all_single
from tests.support.ranks import run_ranks, topology_file

NO_TRITON_HERE = "TRITON_INTERPRET" if find_spec("triton") else "Triton is not installed"


def expect_everywhere(pattern, call, *arguments, **keywords):
    """Check that the call raises a matching NimbleError, and that the group still works after."""
    with pytest.raises(NimbleError) as caught:
        call(*arguments, **keywords)
    assert re.search(pattern, str(caught.value)), str(caught.value)
    ranks = torch.arange(4.0)
    assert torch.equal(all_to_all(ranks * 0 + dist.get_rank(), config=Config(debug=True)), ranks)
    return str(caught.value)


def on_rank_2(good, bad):
    return good | bad if dist.get_rank() == 2 else good


def bad_all_to_alls(path):
    good = {"output": torch.empty(8, 3), "input": torch.ones(8, 3), "config": Config(topology=path)}

    def both(*shape, dtype=None):
        return {name: torch.ones(shape, dtype=dtype) for name in ("output", "input")}

    cases = {
        "rank 2: input_split_sizes add up to 7, but input has 8": {
            "input_split_sizes": [1, 2, 2, 2]
        },
        "output_split_sizes has 2 entries": {"output_split_sizes": [4, 4]},
        "none negative": {"input_split_sizes": [-1, 5, 2, 2]},
        "whole numbers": {"input_split_sizes": [2.0, 2, 2, 2]},
        "rank 2 sends 1 rows to rank 0, which expects 2": {"input_split_sizes": [1, 3, 2, 2]},
        "4 ranks cannot share equally": both(7, 3),
        "dtype: torch.float32 on ranks 0, 1, 3; torch.int32 on rank 2": both(
            8, 3, dtype=torch.int32
        ),
        "same dtype and device": {"output": torch.empty(8, 3).half()},
        "Row sizes differ": both(8, 5),
        "not contiguous": {"output": torch.empty(3, 8).T},
        "must be a dense tensor": {"input": [1, 2, 3, 4]},
        "does not fit: it has 8 GPUs": {"config": Config(topology="paper:2")},
        "no such file": {"config": Config(topology="missing.json")},
        "disagree on the topology": {"config": Config(topology="paper")},
        "disagree on Config.rounds": {"config": Config(topology=path, rounds=3)},
        "Pass a nimble_moe.Config": {"config": {"mode": "exact"}},
        NO_TRITON_HERE: {"config": Config(topology=path, kernels="triton")},
    }
    return [
        expect_everywhere(pattern, all_to_all_single, **on_rank_2(good, bad))
        for pattern, bad in cases.items()
    ]


def bad_dispatches(path):
    config = Config(topology=path, debug=True)
    building = {"num_experts": 8, "config": config}
    messages = [
        expect_everywhere(pattern, Dispatcher, **on_rank_2(building, bad))
        for pattern, bad in {
            "multiple of 4": {"num_experts": 6},
            "disagree on num_experts": {"num_experts": 12},
            "disagree on Config.mode": {"config": Config("exact", path, debug=True)},
        }.items()
    ]
    dispatcher, ids = Dispatcher(**building), torch.tensor([[0, 7], [3, -1]])
    good = {"tokens": torch.ones(2, 6), "expert_ids": ids, "weights": torch.ones(2, 2)}
    messages += [
        expect_everywhere(pattern, dispatcher.dispatch, **on_rank_2(good, bad))
        for pattern, bad in {
            r"rank 2: 1 expert id\(s\) are out of range. Use 0 to 7": {"expert_ids": ids + 1},
            "1 expert id": {"expert_ids": ids.where(ids >= 0, -2)},
            "4 expert id": {"expert_ids": ids + (1 << 32)},
            "integer dtype": {"expert_ids": ids.float()},
            "hidden size: 6 on ranks 0, 1, 3; 5 on rank 2": {"tokens": torch.ones(2, 5)},
            "dtype of tokens": {"tokens": torch.ones(2, 6).half()},
            "top-k": {"expert_ids": ids[:, :1], "weights": torch.ones(2, 1)},
            "They must be": {"weights": torch.ones(3, 2)},
            "Reshape it": {"tokens": torch.ones(2, 1, 6)},
            "is a NoneType": {"weights": None},
            "need a gradient": {"tokens": torch.ones(2, 6, requires_grad=True)},
        }.items()
    ]
    routed = dispatcher.dispatch(**good)
    back = {"rows": routed.tokens, "routed": routed}
    messages += [
        expect_everywhere(pattern, dispatcher.combine, **on_rank_2(back, bad))
        for pattern, bad in {
            "without padding": {"rows": torch.ones(9, 6)},
            "dtype of rows": {"rows": routed.tokens.half()},
            "what dispatch returned": {"routed": None},
        }.items()
    ]
    assert dispatcher.combine(**back)[:, 0].tolist() == [2, 1]
    return messages


@pytest.mark.parametrize("calls", [bad_all_to_alls, bad_dispatches])
def test_every_rank_gets_the_same_error_and_carries_on(calls, tmp_path):
    first, *others = run_ranks(4, calls, topology_file(2, 2, folder=tmp_path))
    assert others == [first] * 3


def test_without_a_process_group():
    with pytest.raises(NimbleError, match="init_process_group"):
        Dispatcher(8)
