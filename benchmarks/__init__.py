"""Scripts that measure nimble-moe. Run one from the repository's root: `python -m benchmarks.NAME`.

They build the same small models as the examples, which are scripts and not a package.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))
