"""Times whole DeepSpeed training steps on the testbed, with and without nimble-moe.

    python -m benchmarks.deepspeed_step classic
    python -m benchmarks.deepspeed_step autoep

training_step.py describes the method.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.training_step import (
    BATCH_SIZE,
    HIDDEN_SIZE,
    NUM_EXPERTS,
    NUM_RANKS,
    SEQUENCE_LENGTH,
    TOP_K,
    StepBenchmark,
    TrainStep,
)
from nimble_moe.planning.simulator import Workload
from nimble_moe.workloads.routing import Routing
from text import python_reference

_CONFIG_PATH = Path(__file__).parents[1] / "examples/deepspeed_config.json"


class DeepSpeedBenchmark(StepBenchmark):
    """Trains the model of examples/deepspeed_classic.py, or of deepspeed_hugging_face.py."""

    running_layer = 0  # of the classic model, whose gating function is not told its layer

    def init_distributed(self) -> None:
        """Start DeepSpeed, and make the classic layer's gate follow the recorded routing."""
        from deepspeed.moe import sharded_moe

        from deepspeed_classic import join

        join()
        stock_gating = sharded_moe.topkgating

        def replay_gating(logits: Any, *arguments: Any, **options: Any) -> Any:
            """Mask all but the recorded choices, whose weights still come from the model's gate."""
            ids = self.expert_ids(self.running_layer)
            mask = logits.new_full(logits.shape, -1e9).scatter(1, ids, 0)
            return stock_gating(logits + mask, *arguments, **options)

        sharded_moe.topkgating = replay_gating
        if self.options.lockstep:
            _add_barriers()

    def build_step(self, mode: str) -> TrainStep:
        """Build an engine whose config switches nimble-moe on or off."""
        import torch

        from deepspeed_classic import train_step

        config = json.loads(_CONFIG_PATH.read_text())
        config |= {"nimble": mode != "stock", "train_micro_batch_size_per_gpu": BATCH_SIZE}
        config["zero_optimization"] = {"stage": 0}
        torch.manual_seed(0)
        build = self._build_classic if self.options.kind == "classic" else self._build_autoep
        engine = build(config)
        text = torch.frombuffer(bytearray(python_reference()), dtype=torch.uint8)
        sampler = torch.Generator().manual_seed(engine.global_rank)
        return partial(train_step, engine, text, SEQUENCE_LENGTH, sampler)

    def stock_workload(self, routing: Routing) -> Workload:
        """Return what is sent. The classic layer pads every expert to the fullest one's rows."""
        if self.options.kind == "autoep":
            return routing
        capacity = max(np.bincount(ids.ravel()).max() for ids in routing.expert_ids)
        return np.full((NUM_RANKS, NUM_RANKS), capacity * NUM_EXPERTS // NUM_RANKS)

    def _build_classic(self, config: dict) -> Any:
        import deepspeed

        from deepspeed_classic import Model

        moe = {"num_experts": NUM_EXPERTS, "ep_size": NUM_RANKS, "k": TOP_K, "drop_tokens": False}
        model = Model(HIDDEN_SIZE, self.options.width, SEQUENCE_LENGTH, **moe)
        engine = deepspeed.initialize(model=model, config=config)[0]
        for layer, block in enumerate(model.blocks):
            block.register_forward_pre_hook(partial(self._set_running_layer, layer))
        return engine

    def _build_autoep(self, config: dict) -> Any:
        import deepspeed

        from deepspeed_hugging_face import expert_parallel, small_mixtral

        model = small_mixtral(HIDDEN_SIZE, self.options.width, NUM_EXPERTS, TOP_K)
        engine = deepspeed.initialize(model=model, config=config | expert_parallel(NUM_RANKS))[0]
        for layer, block in enumerate(model.model.layers):
            block.mlp.router.register_forward_hook(partial(self._replay_routing, layer))
        return engine

    def _set_running_layer(self, layer: int, block: Any, inputs: tuple) -> None:
        self.running_layer = layer

    def _replay_routing(self, layer: int, router: Any, inputs: tuple, outputs: tuple) -> tuple:
        """Replace an AutoEP router's choices by the recorded ones, with weights from its gate."""
        ids = self.expert_ids(layer)
        weights = router.gate(inputs[0]).gather(1, ids).softmax(1)
        return weights, ids, ids.flatten().bincount(minlength=NUM_EXPERTS).int()


def _add_barriers() -> None:
    """Put a barrier after each exchange of rows, forward and backward, under both dispatchers."""
    import deepspeed
    import torch.distributed as dist

    from nimble_moe.dispatch.handle import DispatchHandle

    stock_all_to_all = deepspeed.comm.all_to_all_single

    def all_to_all_with_barrier(output: Any, *arguments: Any, **options: Any) -> None:
        stock_all_to_all(output, *arguments, **options)
        if output.is_floating_point():  # rows, and not counts
            dist.barrier()

    def with_barrier(exchange: Callable) -> Callable:
        def run(*arguments: Any, **options: Any) -> Any:
            outputs = exchange(*arguments, **options)
            dist.barrier()
            return outputs

        return run

    deepspeed.comm.all_to_all_single = all_to_all_with_barrier
    # Every pass of a dispatch or a combine is one of these two. On CPUs, they return when done.
    DispatchHandle.scatter = with_barrier(DispatchHandle.scatter)
    DispatchHandle.reduce = with_barrier(DispatchHandle.reduce)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "kind",
        choices=["classic", "autoep"],
        help="DeepSpeed's own MoE layer, or a Hugging Face Mixtral under AutoEP",
    )
    DeepSpeedBenchmark(parser).run()
