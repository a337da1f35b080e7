"""The largest topology that is accepted, so that a wrong file fails fast and in little memory."""

from nimble_moe.errors import NimbleError

MAX_NODES = 1 << 16
MAX_DEVICES_PER_NODE = 256  # applies to GPUs and to NICs separately
MAX_LINK_OVERRIDES = 1 << 16  # entries in a document's "links"
MAX_GPUS_WITH_ODD_NODES = 1 << 20  # if nodes differ, Topology keeps a table of all GPUs


def check_device_counts(num_gpus: int, num_nics: int) -> None:
    """Raise NimbleError if one node has too many GPUs or NICs."""
    if max(num_gpus, num_nics) > MAX_DEVICES_PER_NODE:
        raise NimbleError(
            f"One node lists {num_gpus} GPUs and {num_nics} NICs, but a node may have at most "
            f"{MAX_DEVICES_PER_NODE} GPUs and {MAX_DEVICES_PER_NODE} NICs. Check that the file "
            "lists each host separately."
        )


def check_override_count(num_links: int) -> None:
    """Raise NimbleError if too many links differ from the usual rate of their kind."""
    if num_links > MAX_LINK_OVERRIDES:
        raise NimbleError(
            f"{num_links} links have a rate of their own, and the limit is {MAX_LINK_OVERRIDES}. "
            "Describe fewer nodes, or give all links of one kind the same rate."
        )
