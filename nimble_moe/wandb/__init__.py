"""Metrics as panels, pictures and alerts. W&B itself is imported only by those who have a run.

reporter   logs one step to W&B, TensorBoard or any other writer
pictures   traffic, links and experts, for W&B and for the HTML report
dashboard  a ready workspace
"""

from nimble_moe.wandb.reporter import Reporter

__all__ = ["Reporter"]
