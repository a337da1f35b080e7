"""Recorded traffic at other sizes, and on other numbers of ranks."""

import numpy as np
import pytest

from nimble_moe import NimbleError
from nimble_moe.workloads.routing import balanced, granite, skewed, zipf
from nimble_moe.workloads.scaling import scale_matrix, scale_routing
from nimble_moe.workloads.traffic import hotspot


def expert_shares(routing):
    counts = np.bincount(np.concatenate(routing.expert_ids).ravel(), minlength=routing.num_experts)
    return counts / counts.sum()


def test_more_tokens_multiply_every_pairs_rows():
    routing = granite(0, [100, 0, 7, 300])
    assert np.array_equal(scale_routing(routing, 4, 3).copies(), 3 * routing.copies())
    assert [len(ids) for ids in scale_routing(routing, 4, 0.01).expert_ids] == [1, 0, 1, 3]


@pytest.mark.parametrize(
    ("ranks", "tokens"),
    [(2, [3000, 1000]), (3, [3500, 1500, 1000]), (8, [4000] * 2 + [2000] * 2 + [1000] * 4)],
)
def test_other_groups_keep_the_tokens_a_rank_and_the_experts_skew(ranks, tokens):
    routing = skewed(0, [4000, 2000, 1000, 1000], zipf(0, 24), 4)
    scaled = scale_routing(routing, ranks)
    assert [len(ids) for ids in scaled.expert_ids] == tokens
    assert expert_shares(scaled) == pytest.approx(expert_shares(routing), abs=0.005)


@pytest.mark.parametrize("ranks", [2, 4, 6, 16])
def test_a_matrix_keeps_what_the_average_rank_sends(ranks):
    rows = hotspot(4, 10**6, 0.9, hot=3)
    scaled = scale_matrix(rows, ranks, 2)
    assert scaled.sum() / ranks == pytest.approx(2 * rows.sum() / 4, rel=1e-4)
    assert scaled.sum(0)[-1] == scaled.sum(0).max()
    assert np.array_equal(scale_matrix(rows, 4), rows)


@pytest.mark.parametrize("experts", [2, 6])
def test_ranks_that_cannot_share_the_experts_are_refused(experts):
    with pytest.raises(NimbleError, match=f"4 ranks cannot share {experts} experts"):
        balanced(0, [8] * 4, experts, 2).copies()
