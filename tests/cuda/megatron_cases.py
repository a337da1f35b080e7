"""Megatron's layer and its overlapping schedule under the model of CUDA: stock, exact and dedup."""

import torch
import torch.distributed as dist
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.moe import moe_utils, shared_experts, token_dispatcher

import nimble_moe.megatron
from megatron_train import seed_experts_apart, small_config
from tests.cuda import cuda_model
from tests.megatron import megatron_cases
from tests.megatron.megatron_cases import SHARED, build_layer, config_for, gradients, layer_spec

RANKS, TOKENS = 2, 16
SETTINGS = {}
SYNCS = {"MoEAlltoAllTokenDispatcher": 1, "ExactDispatcher": 2, "DedupDispatcher": 1}


def permute_without_a_sync(tokens, routing_map, probs, num_out_tokens, **options):
    """Permute as Transformer Engine does. Megatron's permute syncs, and would hide faults."""
    chosen = routing_map.T.flatten().to(torch.int8).argsort(descending=True, stable=True)
    chosen = chosen[:num_out_tokens]
    return tokens[chosen % len(tokens)], probs.T.flatten()[chosen], chosen % len(tokens)


def start():
    """Start Megatron under the model, and patch the places where it would mislead the model."""
    SETTINGS.update(megatron_cases.start(ep=RANKS), num_moe_experts=2 * RANKS, moe_router_topk=2)
    cuda_model.install()
    token_dispatcher.maybe_move_tensor_to_cpu = moe_utils.maybe_move_tensor_to_cpu
    token_dispatcher.permute = permute_without_a_sync
    renumber = shared_experts.set_tensor_grad_fn_sequence_sr
    get_output = shared_experts.SharedExpertMLP.get_output

    def keep_stream(tensor, number):
        if tensor.grad_fn is not None:
            cuda_model.autograd.stream_of(tensor.grad_fn)
        renumber(tensor, number)

    def recorded(experts):
        """Megatron omits this record_stream, since that stream waits before it allocates."""
        output = get_output(experts)
        output.record_stream(torch.cuda.current_stream())
        return output

    shared_experts.set_tensor_grad_fn_sequence_sr = keep_stream
    shared_experts.SharedExpertMLP.get_output = recorded


def through_a_layer(config):
    """Two micro-batches. Dedup mode must sync once in each, and exact mode once more than stock."""
    layer, results = build_layer(config).to("cuda"), []
    generator = torch.Generator().manual_seed(dist.get_rank())
    for hidden, grad in torch.randn(2, 2, TOKENS, 1, 16, generator=generator).cuda():
        leaf = hidden.clone().requires_grad_()
        with cuda_model.host_syncs(allowed=SYNCS[type(layer.token_dispatcher).__name__]):
            output, _ = layer(leaf * 1)
            output.backward(grad)
        results += [output.detach(), leaf.grad]
    return [*results, *gradients(layer)]


def through_the_overlapping_schedule(config):
    """One micro-batch's forward pass runs beside the other's backward pass, on two streams."""
    config.overlap_moe_expert_parallel_comm = True  # the config itself would demand 16 bits
    torch.manual_seed(0)
    model = GPTModel(config, layer_spec(config), 16, TOKENS)
    model.model_type = ModelType.encoder_or_decoder
    seed_experts_apart(model, 0)
    generator = torch.Generator().manual_seed(dist.get_rank())
    texts = torch.randint(16, (2, 1, TOKENS + 1), generator=generator).cuda()
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device="cuda").triu(1)

    def forward(batches, model, return_schedule_plan):
        text, positions = next(batches), torch.arange(TOKENS, device="cuda")[None]
        plan = model.build_schedule_plan(text[:, :-1], positions, future, labels=text[:, 1:])
        return plan, lambda losses: (losses.mean(), losses.detach().mean())

    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(texts)],
        model=[model.to("cuda")],
        num_microbatches=len(texts),
        seq_length=TOKENS,
        micro_batch_size=1,
        forward_only=False,
    )
    return [*losses, *gradients(model)]


def compare(run, **settings):
    """Compare both modes with stock, and allow only the faults that stock has on the same lines.

    The model is stricter than Megatron. Stock makes arrays of its counts before they arrive, and
    frees a table that both streams used.
    """
    with cuda_model.collect_faults() as stock_faults:
        want = [each.cpu() for each in run(small_config(**SETTINGS | settings))]
    for mode in ("exact", "dedup"):
        nimble_moe.megatron.enable(config_for(mode, counters=False))
        with cuda_model.collect_faults() as faults:
            got = [each.cpu() for each in run(small_config(**SETTINGS | settings))]
        nimble_moe.megatron.disable()
        assert not (new_faults := set(faults) - set(stock_faults)), (
            f"{run.__name__}, {mode}: {new_faults}"
        )
        for a, b in zip(got, want, strict=True):
            assert (a - b).norm() <= (mode == "dedup") * 1e-5 * b.norm()


def shared_expert_overlap():
    compare(through_a_layer, **SHARED, moe_shared_expert_overlap=True)


def expert_parallel_overlap():
    compare(through_the_overlapping_schedule, num_layers=2)


CASES = expert_parallel_overlap, shared_expert_overlap  # the schedule sets up Megatron's loss scale


def run_cases():
    start()
    for case in CASES:
        case()
