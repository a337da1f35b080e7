"""Shows nimble-moe's metrics in W&B and TensorBoard, as panels, pictures and alerts.

The wandb package is optional, so it is imported only once there is a run to log to. The modules,
in reading order:

    reporter        logs the metrics of one step to W&B, TensorBoard or any other writer
    rows            finds each step's metrics a row in a W&B run whose step belongs to the user
    missing_writer  warns once if the metrics reach no writer
    trainer         adds the metrics to the logs of Hugging Face's Trainer
    pictures        draws heat maps of traffic, links and experts, for W&B and the HTML report
    dashboard       builds a W&B workspace with panels for those metrics and pictures
"""

from nimble_moe.wandb.reporter import Reporter

__all__ = ["Reporter"]
