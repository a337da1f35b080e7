"""Times whole Megatron training steps on the testbed, with and without nimble-moe.

    python -m benchmarks.megatron_step --shares 0.2 0.5 0.8

training_step.py describes the method.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.training_step import (
    BATCH_SIZE,
    HIDDEN_SIZE,
    NUM_LAYERS,
    SEQUENCE_LENGTH,
    TOP_K,
    StepBenchmark,
    TrainStep,
)
from text import python_reference


class MegatronBenchmark(StepBenchmark):
    """Trains the small GPT of examples/megatron_train.py."""

    def init_distributed(self) -> None:
        """Start Megatron's process groups."""
        from megatron_train import join

        self.device = join()

    def build_step(self, mode: str) -> TrainStep:
        """Build the model. nimble-moe stays enabled afterwards, so "stock" must come first."""
        import nimble_moe.megatron
        from megatron_train import Trainer, small_config

        if mode != "stock":
            nimble_moe.megatron.enable(nimble_moe.Config(mode))
        config = small_config(
            hidden_size=HIDDEN_SIZE,
            moe_ffn_hidden_size=self.options.width,
            num_layers=NUM_LAYERS,
            moe_router_topk=TOP_K,
            moe_aux_loss_coeff=0,
        )
        trainer = Trainer(config, python_reference(), (BATCH_SIZE, SEQUENCE_LENGTH), 0, self.device)
        for layer in trainer.model.decoder.layers:
            layer.mlp.router.register_forward_hook(self._replay_routing)
            if self.options.lockstep:
                layer.mlp.dispatch = partial(_with_barriers, layer.mlp.dispatch)
                layer.mlp.combine = partial(_with_barriers, layer.mlp.combine)
        return trainer.step

    def _replay_routing(self, router: Any, inputs: tuple, outputs: tuple) -> tuple:
        """Replace a router's choices by the recorded ones, with weights from its own logits."""
        ids = self.expert_ids(router.layer_number - 1)
        routing_map = outputs[1].new_zeros(outputs[1].shape).scatter(1, ids, True)
        logits = router.gating(inputs[0]).view(routing_map.shape)
        return logits.masked_fill(~routing_map, -float("inf")).softmax(1), routing_map


def _with_barriers(exchange: Callable, rows: Any, *arguments: Any) -> object:
    """Run a dispatch or a combine, with a barrier after it and one after its backward pass."""
    import torch.distributed as dist

    rows.register_hook(lambda grad: dist.barrier())
    result = exchange(rows, *arguments)
    dist.barrier()
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    MegatronBenchmark(parser).run()
