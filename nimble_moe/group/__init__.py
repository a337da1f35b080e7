"""What the ranks of a group decide together, from numbers that all of them have.

route_tuner  times the likely routes, and keeps the quickest for each shape
notices      log lines that a job should see once
"""
