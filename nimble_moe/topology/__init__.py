"""The hardware of a cluster: its GPUs, NICs and links, and how fast they are. Imports no torch.

Presets, files and discovery all produce a *document*, which is the parsed JSON of a topology file.
`Topology.from_dict` checks the document and builds the model that the planner uses.

The model:
    model              Topology and Link: where ranks are, and which links a send crosses
    node               one machine's GPUs, NVLinks and NICs
    network            the switches between nodes
    rates              rates as text, such as "400 Gb/s"
    limits             the largest input that is accepted

Documents:
    reader             a preset's name or a file's path, turned into a document
    presets            the documents of well-known machines and of the testbed
    document           checks a document and extracts Topology's fields
    document_values    checks single JSON values
    link_names         checks the names in a document's "links"
    document_writer    a node or a network as a section of a document
    assumed            the fallback if no topology is named or discovered

From a description of the hardware to a document:
    devices, host      GPUs, NICs and hosts, as NVML, nvidia-smi or NCCL's XML describes them
    nccl_settings      NCCL's environment variables and config files
    nic_choice         which NICs NCCL gives each GPU
    inference          one host as a Node, with cautious guesses for what is unknown
    cluster            all hosts as one document

Sources of such descriptions:
    smi                the output of `nvidia-smi topo -m`
    nccl_xml           NCCL's topology XML
    launcher_prefixes  removes the line prefixes of srun, pdsh and the like
    discovery          the running job or this machine, read through the next two
    nvml, sysfs        GPUs from NVML; RDMA ports and the PCI tree from Linux
"""

from nimble_moe.topology.model import Link, Topology

__all__ = ["Link", "Topology"]
