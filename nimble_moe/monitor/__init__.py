"""What the exchanges of this process did."""
