"""A fake GPU machine: replacements for NVML's functions, and a sysfs tree in a temporary folder.

Machines are built from `nvidia-smi topo -m` tables and from listings of /sys/class/infiniband.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from nimble_moe.topology import sysfs

SAMPLES = Path(__file__).parents[3] / "shared/topologies"
CASES = SAMPLES.with_name("cases")
needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="shared/cases is missing")
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="shared/topologies is missing")
_LEVELS = ("SYS", "NODE", "PHB", "PXB", "PIX")


def table(gpus=4, link="NV6", nics=4, switches=None):
    """Make up the output of `nvidia-smi topo -m`, with `link` between all pairs of GPUs.

    `switches` names the PCIe switch of each GPU and then of each NIC. By default, GPU i and NIC i
    share a switch.
    """
    switches = switches or [*range(gpus), *range(nics)]
    names = [f"GPU{i}" for i in range(gpus)] + [f"mlx5_{i}" for i in range(nics)]

    def cell(a, b):
        near = "PIX" if switches[a] == switches[b] else "NODE"
        return " X " if a == b else link if max(a, b) < gpus else near

    rows = [[name, *(cell(a, b) for b in range(len(names))), "0-7"] for a, name in enumerate(names)]
    return "".join("\t".join(row) + "\n" for row in [["", *names, "CPU Affinity"], *rows])


class Machine:
    """A fake of the machine that an nvidia-smi table shows. `install` makes discovery see it.

    Args:
        root: The folder that stands for "/".
        text: The table.
        switched: Whether the NVLinks lead to NVSwitches, which a table does not show.
        cluster: The first byte of the NVLink cluster's UUID, or 0 for no cluster.
    """

    def __init__(self, root, text, switched=False, cluster=0):
        self.root = Path(root)
        self.switched = switched
        self.cluster = cluster
        self.counters = {}  # NVML's field values, by (GPU, field id, link)
        self.num_fields_per_call = []  # the number of fields that each NVML call requested
        rows = [line.split() for line in text.splitlines() if re.match(r"\w+\s.*\bX(\s|$)", line)]
        rows = [row[: 1 + len(rows)] for row in rows]
        self.cells = [row[1:] for row in rows]
        self.gpus = sum(row[0].startswith("GPU") for row in rows)
        legend = dict(re.findall(r"(NIC\d+): (\S+)", text))
        for device, row in enumerate(rows):
            folder = self._add_to_pci_tree(device)
            if device >= self.gpus:
                self.add_nic(legend.get(row[0], row[0]), folder)

    def write(self, path, value):
        """Write a file, at a path relative to the fake root."""
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{value}\n")

    def set_port(self, name, **files):
        """Write files such as `state` and `rate` in the sysfs folder of a NIC's port."""
        for file, value in files.items():
            self.write(f"sys/class/infiniband/{name}/ports/1/{file}", value)

    def add_nic(self, name, folder):
        """Add an active 400 Gb/s InfiniBand NIC, whose PCI device is `folder`."""
        self.set_port(name, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", link_layer="InfiniBand")
        (self.root / "sys/class/infiniband" / name / "device").symlink_to(folder)

    def bus(self, device):
        """Return the PCI address of the device in this row of the table."""
        return f"0000:{0x80 + device:02x}:00.0"

    def _add_to_pci_tree(self, device):
        """Create the device's sysfs folder, at the PCI distance from the NICs that the table shows.

        At each level of the tree, it goes in the branch of the first NIC that is at least so near.
        """

        def anchor(level):
            near, nics = ("X", *_LEVELS[level:]), range(self.gpus, len(self.cells))
            return next((nic for nic in nics if self.cells[device][nic] in near), device)

        numa, host, *bridges = map(anchor, range(1, 5))
        # A root port, and two switches with an upstream and a downstream port each.
        owners = [bridges[0], bridges[0], *[bridges[1]] * 2, device]
        chain = [f"pci0000:{host:02x}", *(f"0000:{b:02x}:0{i}.0" for i, b in enumerate(owners))]
        folder = Path("sys/devices", *chain, self.bus(device))
        self.write(folder / "numa_node", numa)
        (self.root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
        (self.root / "sys/bus/pci/devices" / self.bus(device)).symlink_to(self.root / folder)
        return self.root / folder

    def nvlink_remotes(self, gpu):
        """Return the remote GPU of each of a GPU's NVLinks, or None for a switch."""
        num_links = [int(cell[2:]) if cell[:2] == "NV" else 0 for cell in self.cells[gpu]]
        if self.switched:
            return [None] * max(num_links)
        return [peer for peer, count in enumerate(num_links) for _ in range(count)]

    def install(self, patch):
        """Replace NVML and sysfs through a MonkeyPatch. A GPU's handle is its index plus 1."""

        def unsupported():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

        def pci(gpu):
            return (
                unsupported()
                if gpu is None
                else SimpleNamespace(busId=f"0000{self.bus(gpu)}".upper())
            )

        def end(handle, link):
            ends = self.nvlink_remotes(handle - 1)
            return ends[link] if link < len(ends) else unsupported()

        def fabric(handle, info):
            assert info.contents.version == pynvml.nvmlGpuFabricInfo_v2
            info.contents.clusterUuid[0], info.contents.state = self.cluster, 3

        def fields(handle, wanted):
            values = (pynvml.c_nvmlFieldValue_t * len(wanted))()
            for value, key in zip(values, wanted, strict=True):
                found = self.counters.get((handle - 1, *key))
                value.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if found is None else 0
                value.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
                value.value.ullVal = found or 0
            self.num_fields_per_call.append(len(wanted))
            return values

        uuids = {f"GPU-{gpu}f-beef": gpu + 1 for gpu in range(self.gpus)}
        functions = {
            "Count": lambda: self.gpus,
            "HandleByIndex": lambda index: index + 1,
            "HandleByUUID": lambda uuid: uuids.get(uuid) or unsupported(),
            "Index": lambda handle: handle - 1,
            "UUID": lambda handle: list(uuids)[handle - 1],
            "PciInfo": lambda handle: pci(handle - 1),
            "CudaComputeCapability": lambda handle: (9, 0),
            "MaxPcieLinkGeneration": lambda handle: 5,
            "CurrPcieLinkWidth": lambda handle: 16,
            "NvLinkState": lambda handle, link: end(handle, link) != -1,
            "NvLinkRemoteDeviceType": lambda handle, link: 2 * (end(handle, link) is None),
            "NvLinkRemotePciInfo": lambda handle, link: pci(end(handle, link)),
            "GpuFabricInfoV": fabric,
            "FieldValues": fields,
        }
        for name, function in functions.items():
            patch.setattr(pynvml, f"nvmlDeviceGet{name}", function)
        patch.setattr(pynvml, "nvmlInit", lambda: None)
        patch.setattr(sysfs, "ROOT", self.root)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setenv("NCCL_CONF_FILE", str(self.root / "own.conf"))
        return self
