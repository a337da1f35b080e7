"""Whole Megatron training steps on the testbed, stock against nimble-moe. See training_step.py.

python -m benchmarks.megatron_step --shares 0.2 0.5 0.8
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.training_step import BATCH, HIDDEN, LAYERS, TOP_K, Race, Step
from text import python_reference


class MegatronRace(Race):
    def join(self) -> None:
        from megatron_train import join

        self.device = join()

    def build(self, mode: str) -> Step:
        import nimble_moe.megatron
        from megatron_train import Trainer, small_config

        if mode != "stock":
            nimble_moe.megatron.enable(nimble_moe.Config(mode))
        shapes = {
            "hidden_size": HIDDEN,
            "moe_ffn_hidden_size": self.options.width,
            "num_layers": LAYERS,
        }
        config = small_config(moe_router_topk=TOP_K, moe_aux_loss_coeff=0, **shapes)
        trainer = Trainer(config, python_reference(), BATCH, 0, self.device)
        for layer in trainer.model.decoder.layers:
            layer.mlp.router.register_forward_hook(self._replay)
            for name in ("dispatch", "combine") if self.options.lockstep else ():
                setattr(layer.mlp, name, partial(_together, getattr(layer.mlp, name)))
        return trainer.step

    def _replay(self, router: Any, inputs: tuple, outputs: tuple) -> tuple:
        """The recorded choices, weighted by the model's own router."""
        ids = self.expert_ids(router.layer_number - 1)
        chosen = outputs[1].new_zeros(outputs[1].shape).scatter(1, ids, True)
        logits = router.gating(inputs[0]).view(chosen.shape)
        return logits.masked_fill(~chosen, -float("inf")).softmax(1), chosen


def _together(exchange: Callable, rows: Any, *rest: Any) -> object:
    import torch.distributed as dist

    rows.register_hook(lambda grad: dist.barrier())
    result = exchange(rows, *rest)
    dist.barrier()
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    MegatronRace(parser).run()
