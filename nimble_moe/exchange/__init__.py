"""All that talks to other ranks.

    transport    the two collectives: a gather and an uneven exchange
    agreement    the count gather, which also turns any rank's bad input into every rank's error
    channel      what a group keeps between calls
    streams      the CUDA stream that communication runs on
    rounds       the executor

For plain bytes: splits (checked), transfer (moved), all_to_all (the drop-in).
For tokens: lists (counted), tables (placed), trip (moved), autograd, dispatcher (the public class).
"""
