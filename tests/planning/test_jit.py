"""numba's cache is renewed by any edit that can change compiled code, and says what it compiles."""

import os
import sys

from nimble_moe.dispatch.counts import unpack_records
from tests.support.commands import run

# Three modules that pass for the package's own, as `nimble_moe.NAME`.
SOURCES = {
    "constant": "FACTOR = 2",
    "callee": """
from nimble_moe.constant import FACTOR
from nimble_moe.planning.jit import inner

@inner
def scale(x):
    return FACTOR * x
""",
    "caller": """
from nimble_moe.callee import scale
from nimble_moe.planning.jit import compiled

@compiled
def entry(x):
    return scale(x) + 1
""",
}
SCRIPT = """
import sys, nimble_moe
nimble_moe.__path__.append(sys.argv[1])
from nimble_moe.caller import entry
from nimble_moe.planning.jit import showing_progress
with showing_progress("a test"):
    print(entry(10))
"""
PROGRESS = "nimble-moe: compiling a test, once for this installation: caller.entry"


def test_an_edit_in_another_module_renews_the_cache(tmp_path):
    def printed(**edits):
        for name, source in edits.items():
            (tmp_path / f"{name}.py").write_text(source)
        env = os.environ | {"RANK": "0"}
        return run(sys.executable, "-B", "-c", SCRIPT, tmp_path, env=env).splitlines()

    assert printed(**SOURCES) == [PROGRESS, "21"]
    assert printed() == ["21"]
    assert printed(constant="FACTOR = 3") == [PROGRESS, "31"]
    assert printed(callee=SOURCES["callee"].replace("*", "+")) == [PROGRESS, "14"]


def test_the_cache_is_the_same_without_triton():
    script = """
import sys
sys.modules["triton"] = None
from nimble_moe.dispatch.counts import unpack_records
print(unpack_records.__qualname__)
"""
    assert run(sys.executable, "-c", script).split() == [unpack_records.__qualname__]
