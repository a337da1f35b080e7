"""The calls of DeepEP 1 and 2 that `bench` makes, over torch's all-to-all.

Arguments have the names and the order of DeepEP 1.2.1 and 2.1.0.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist


def _send(rows, received, sent):
    output = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows, received, sent)
    return output


def _in_rank(topk_idx, num_experts):
    ranks = dist.get_world_size()
    return (topk_idx[:, :, None] // (num_experts // ranks) == torch.arange(ranks)).any(1)


def _dispatch(x, in_rank):
    ones, token, sent = [1] * in_rank.shape[1], in_rank.T.nonzero()[:, 1], in_rank.sum(0)
    splits = _send(sent, ones, ones).tolist(), sent.tolist()
    return _send(x[token], *splits), (len(x), token, splits)


def _combine(x, handle):
    tokens, token, splits = handle
    sums = torch.zeros(tokens, x.shape[1]).index_add(0, token, _send(x, *splits[::-1]).float())
    return sums.to(x.dtype), None, None


class ElasticBuffer:
    def __init__(self, group, *, num_max_tokens_per_rank, hidden, num_topk):
        self.shapes = (num_max_tokens_per_rank, hidden), (num_max_tokens_per_rank, num_topk)

    def dispatch(self, x, topk_idx, topk_weights, *, num_experts, num_max_tokens_per_rank):
        assert (x.shape, topk_idx.shape) == self.shapes and topk_weights.dtype == torch.float32
        rows, handle = _dispatch(x, _in_rank(topk_idx, num_experts))
        return rows, None, None, handle, None

    combine = staticmethod(_combine)


class Buffer:
    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        assert (num_nvl_bytes, num_rdma_bytes) == (2, 3)

    @staticmethod
    def get_dispatch_config(num_ranks):
        return SimpleNamespace(
            get_nvl_buffer_size_hint=lambda hidden_bytes, num_ranks: 2,
            get_rdma_buffer_size_hint=lambda hidden_bytes, num_ranks: 3,
        )

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx, num_experts):
        return "per rank", "per node", "per expert", _in_rank(topk_idx, num_experts), None

    def dispatch(
        self,
        x,
        handle,
        num_tokens_per_rank,
        num_tokens_per_rdma_rank,
        is_token_in_rank,
        num_tokens_per_expert,
        topk_idx,
        topk_weights,
    ):
        counts = num_tokens_per_rank, num_tokens_per_rdma_rank, num_tokens_per_expert
        assert handle is None and counts == ("per rank", "per node", "per expert")
        assert (topk_idx.dtype, topk_weights.dtype) == (torch.int64, torch.float32)
        rows, handle = _dispatch(x, is_token_in_rank)
        return rows, None, None, None, handle, None

    combine = staticmethod(_combine)
