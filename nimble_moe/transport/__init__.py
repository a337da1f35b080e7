"""All that talks to other ranks, or to the device's streams.

collectives  the gather and the uneven exchange
streams      the CUDA stream that communication runs on
clock        times that are taken on the device and read without a sync
watchdog     says what a stalled rank waits for
custom_ops   makes an exchange one opaque operation to PyTorch
"""
