"""Tell each place in the lists which row it is copied from: its parent.

A token's copies form a tree: token, node, GPU, expert. A parent is written as row * K + slot, where
the row is a place in a list one level up, or else the token's index. Slots follow the experts'
keys, so summing a row's slots from left to right is summing in a fixed order.
"""

import torch
from torch import Tensor

from nimble_kernels.compiler import cdiv, next_power_of_2, tl, triton
from nimble_kernels.count_routes import EXPERT, GPU, NODE, Lists, keys_of, load_keys


@triton.jit(do_not_specialize=["count"])
def _link_routes(
    expert_ids: tl.tensor, keys: tl.tensor, places: tl.tensor, parents: tl.tensor,
    choices: tl.tensor, count: tl.tensor,
    K: tl.constexpr, EXPERTS: tl.constexpr, WIDE_K: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    k = tl.arange(0, WIDE_K)[None, :]
    choice, inside, level = tokens * K + k, (tokens < count) & (k < K), count.to(tl.int64) * K
    key = load_keys(expert_ids, keys, choice, inside, EXPERTS)
    expert = tl.load(places + choice, mask=inside, other=-1)
    gpu = tl.load(places + level + choice, mask=inside, other=-1)
    node = tl.load(places + 2 * level + choice, mask=inside, other=-1)
    slot = tl.zeros([TILE, WIDE_K], tl.int32)
    leads_gpu, leads_node = gpu >= 0, node >= 0
    for j in tl.static_range(K):
        other = tokens * K + j
        other_key = load_keys(expert_ids, keys, other, tokens < count, EXPERTS)
        earlier = (other_key < key) | ((other_key == key) & (j < k))
        slot += earlier.to(tl.int32)
        leads_gpu &= ~earlier | (tl.load(places + level + other, mask=tokens < count) != gpu)
        leads_node &= ~earlier | (tl.load(places + 2 * level + other, mask=tokens < count) != node)
    token = tokens.to(tl.int32)
    tl.store(choices + expert, token * K + k, mask=gpu >= 0)
    tl.store(parents + expert, gpu * K + slot, mask=gpu >= 0)
    tl.store(parents + gpu, tl.where(node >= 0, node, token) * K + slot, mask=leads_gpu)
    tl.store(parents + node, token * K + slot, mask=leads_node)


def link_routes(expert_ids: Tensor, lists: Lists, places: Tensor) -> tuple[Tensor, Tensor]:
    """Each place's parent, and for places in the experts' lists, the choice t * K + k behind it.

    Both are int32, and are set only as far as the lists reach.
    """
    count, top_k = expert_ids.shape
    parents, choices = places.new_empty(3 * count * top_k), places.new_empty(count * top_k)
    wide = next_power_of_2(top_k)
    tile = max(512 // wide, 1)
    _link_routes[(max(cdiv(count, tile), 1),)](
        expert_ids, lists.keys, places, parents, choices, count,
        K=top_k, EXPERTS=len(lists.keys), WIDE_K=wide, TILE=tile,
    )  # fmt: skip
    return parents, choices


def link_routes_reference(
    expert_ids: Tensor, lists: Lists, places: Tensor
) -> tuple[Tensor, Tensor]:
    count, top_k = expert_ids.shape
    parents, choices = places.new_empty(3 * count * top_k), places.new_empty(count * top_k)
    order = keys_of(expert_ids, lists).argsort(dim=1, stable=True)
    places = places.gather(2, order.expand_as(places))
    leads = (places >= 0) & (places[GPU] >= 0)
    leads[:, :, 1:] &= places[:, :, 1:] != places[:, :, :-1]
    token = torch.arange(count, device=places.device)[:, None].expand(count, top_k)
    rows = torch.stack([places[GPU], torch.where(places[NODE] >= 0, places[NODE], token), token])
    slot = torch.arange(top_k, device=places.device)
    parents[places[leads]] = (rows * top_k + slot)[leads].int()
    choices[places[EXPERT][leads[EXPERT]]] = (token * top_k + order)[leads[EXPERT]].int()
    return parents, choices
