"""What the cluster is made of. Nothing here imports torch.

model, node, network   the links, and which of them a send crosses
reader                 a preset or a file, through document (JSON), smi or nccl_xml
discovery              this machine and the job's others, through nvml and sysfs
survey                 what such sources know, and the safe choice for what they do not
assumed                the last resort: the launcher's nodes
"""

from nimble_moe.topology.model import Link, Topology

__all__ = ["Link", "Topology"]
