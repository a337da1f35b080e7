"""The routes that a dispatch can take. All give the same bits.

one hop           A row goes straight to each GPU that wants it.
source rail       It crosses once to each node on its source's rail, and then reaches the GPUs.
destination rail  It goes to the local peer on the receiver's rail, and then crosses.
rails             Like source rail, but spread over all rails by the closed form.
planner           It follows the shares that `Planner` finds.
windows           Like rails, but kernels cross NVLink themselves, through windows.
"""

# Compiled code and the metrics refer to a route by its index here.
ROUTES = ("one hop", "source rail", "destination rail", "rails", "planner", "windows")
ONE_HOP, SOURCE_RAIL, DESTINATION_RAIL, RAILS, PLANNER, WINDOWS = ROUTES
