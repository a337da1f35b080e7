"""Traffic to plan, simulate and benchmark: generated, recorded or read from a file. No torch.

One step of a workload is either a matrix [senders, receivers], or a `Routing` with the expert ids
of each rank's tokens.

Generators:
    traffic      matrices: uniform, hotspot, bursts and so on
    routing      Routing, and expert choices that are random or come from a real model
    models       the MoE shapes of well-known models
    scaling      recorded traffic at other sizes, and on other numbers of ranks

Files:
    limits       the largest input that is accepted
    recording    the format in which a job records its calls, and its reader
    files        a user's CSV, npy or npz file
    model_config a Hugging Face model's config.json

The CSV reader, which accepts tables as spreadsheets, R, pandas and launchers write them:
    csv_matrix   the entry point, which uses the others in this order
    csv_rows     splits the text into rows and cells
    csv_layout   finds the header, the label columns and the block of numbers
    csv_labels   works out which rank each label stands for
    csv_numbers  parses cells such as "2,000,000"
"""
