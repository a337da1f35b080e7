"""What a group shares between its calls, and the all-to-all of plain bytes.

    agreement    the count gather, which also turns any rank's bad input into every rank's error
    roll_call    hears from the whole job through its store, where no collective can
    channel      what a group keeps between calls

For plain bytes: splits (checked), route_choice, transfer and rounds (moved), all_to_all (the
drop-in), sorted_rows (for a framework that has sorted its rows by expert).
For steering: sensors, steering (notes and probes), traffic_class.
For watching: phases (names and times), accounts (the ledger's entries), recorder.
"""
