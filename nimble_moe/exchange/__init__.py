"""All that talks to other ranks.

    transport    the two collectives: a gather and an uneven exchange
    agreement    the count gather, which also turns any rank's bad input into every rank's error
    roll_call    hears from the whole job through its store, where no collective can
    channel      what a group keeps between calls
    streams      the CUDA stream that communication runs on
    rounds       the executor
    watchdog     says what a stalled rank waits for

For plain bytes: splits (checked), transfer (moved), all_to_all (the drop-in), sorted_rows (for a
framework that has sorted its rows by expert).
For tokens: lists (counted), tables (placed), trip (moved), autograd, dispatcher (the public class).
For steering: clock (times without a sync), sensors, steering (notes and probes), traffic_class.
For watching: phases (names and times), accounts (the ledger's entries), recorder.
"""
