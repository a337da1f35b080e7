"""Whole DeepSpeed training steps on the testbed, stock against nimble-moe. See training_step.py.

python -m benchmarks.deepspeed_step classic
python -m benchmarks.deepspeed_step autoep
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.training_step import BATCH, EXPERTS, HIDDEN, RANKS, TOP_K, Race, Step
from nimble_moe.planning.simulator import Workload
from nimble_moe.workloads.routing import Routing
from text import python_reference


class DeepSpeedRace(Race):
    def join(self) -> None:
        from deepspeed.moe import sharded_moe

        from deepspeed_classic import join

        def gating(logits: Any, *rest: Any, **options: Any) -> Any:
            """The recorded choices, weighted by the model's own gate."""
            allowed = logits.new_full(logits.shape, -1e9).scatter(1, self.expert_ids(self.layer), 0)
            return stock_gating(logits + allowed, *rest, **options)

        join()
        stock_gating, sharded_moe.topkgating = sharded_moe.topkgating, gating
        if self.options.lockstep:
            _keep_in_step()

    def build(self, mode: str) -> Step:
        import deepspeed
        import torch

        from deepspeed_classic import train_step

        config = json.loads(
            (Path(__file__).parents[1] / "examples/deepspeed_config.json").read_text()
        )
        config |= {"nimble": mode != "stock", "train_micro_batch_size_per_gpu": BATCH[0]}
        config["zero_optimization"] = {"stage": 0}
        torch.manual_seed(0)
        if self.options.kind == "classic":
            from deepspeed_classic import Model

            moe = {"num_experts": EXPERTS, "ep_size": RANKS, "k": TOP_K, "drop_tokens": False}
            model = Model(HIDDEN, self.options.width, BATCH[1], **moe)
            engine = deepspeed.initialize(model=model, config=config)[0]
            for i, block in enumerate(model.blocks):
                block.register_forward_pre_hook(lambda *_, i=i: setattr(self, "layer", i))
        else:
            from deepspeed_hugging_face import expert_parallel, small_mixtral

            model = small_mixtral(HIDDEN, self.options.width, EXPERTS, TOP_K)
            engine = deepspeed.initialize(model=model, config=config | expert_parallel(RANKS))[0]
            for i, layer in enumerate(model.model.layers):
                layer.mlp.router.register_forward_hook(partial(self._replay, i))
        text = torch.frombuffer(bytearray(python_reference()), dtype=torch.uint8)
        sampler = torch.Generator().manual_seed(engine.global_rank)
        return partial(train_step, engine, text, BATCH[1], sampler)

    def stock_workload(self, routing: Routing) -> Workload:
        if self.options.kind == "autoep":
            return routing
        capacity = max(np.bincount(ids.ravel()).max() for ids in routing.expert_ids)
        return np.full((RANKS, RANKS), capacity * EXPERTS // RANKS)

    def _replay(self, layer: int, router: Any, inputs: tuple, outputs: tuple) -> tuple:
        ids = self.expert_ids(layer)
        weights = router.gate(inputs[0]).gather(1, ids).softmax(1)
        return weights, ids, ids.flatten().bincount(minlength=EXPERTS).int()


def _keep_in_step() -> None:
    """A barrier after each exchange of rows, forward and backward."""
    import deepspeed
    import torch.distributed as dist
    from nimble_moe.exchange import trip

    def stock(output: Any, *rest: Any, **options: Any) -> None:
        all_to_all(output, *rest, **options)
        if output.is_floating_point():  # and not counts
            dist.barrier()

    def ours(*arguments: Any, **options: Any) -> None:
        run_rounds(*arguments, **options)
        dist.barrier()

    all_to_all, deepspeed.comm.all_to_all_single = deepspeed.comm.all_to_all_single, stock
    run_rounds, trip.run_rounds = trip.run_rounds, ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kind", choices=["classic", "autoep"])
    DeepSpeedRace(parser).run()
