"""What the cluster is made of. Nothing here imports torch.

model, node, network   the links, and which of them a send crosses
reader                 a preset or a file, through document (JSON), smi or nccl_xml, and text
discovery              this machine and the job's others, through nvml, sysfs and nccl_settings
devices, survey        what such sources know of a host, and the safe choice for what they do not
nic_choice             which NICs NCCL gives each GPU
cluster                the surveys of all hosts, as one document
assumed                the last resort: the launcher's nodes
"""

from nimble_moe.topology.model import Link, Topology

__all__ = ["Link", "Topology"]
