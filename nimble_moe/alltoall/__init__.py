"""The drop-in all-to-all of plain bytes."""
