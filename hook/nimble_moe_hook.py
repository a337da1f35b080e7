"""Makes DeepSpeed honour "nimble" in its config, even in a script that never imports nimble-moe.

DeepSpeed has no plugin interface. So every Python in the environment calls `watch` as it starts,
from nimble_moe_hook.pth. `import torch` calls it too, through an entry point, for installs whose
.pth files are not read, such as `pip install --target`. `watch` adds an import hook that does
nothing until DeepSpeed's engine is imported. NIMBLE_HOOK=0 switches it off.

Since every Python program pays for this module, it is outside the package, and at start-up it
imports only modules that Python has already loaded.
"""

import os
import sys

TYPE_CHECKING = False  # importing it from typing would slow down the start of every program
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_ENGINE_MODULE = "deepspeed.runtime.engine"


def watch() -> None:
    """Install the import hook, unless NIMBLE_HOOK switches it off or it is already installed."""
    is_off = os.environ.get("NIMBLE_HOOK", "").strip().lower() in ("0", "false", "no", "off")
    if not is_off and not is_watching():
        sys.meta_path.insert(0, _EngineFinder)


def is_watching() -> bool:
    """Return whether the import hook is installed in this process."""
    return _EngineFinder in sys.meta_path


class _EngineFinder:
    """A meta path finder that lets the other finders find the engine, and then wraps its loader."""

    # Guards against recursion: this finder asks all finders, and another import hook may do so too.
    is_searching = False

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        """Return the engine module's spec with a wrapped loader, and None for any other module."""
        if name != _ENGINE_MODULE or cls.is_searching:
            return None
        from importlib.util import find_spec

        cls.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            cls.is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _EngineLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _EngineLoader:
    """Delegates to the real loader of the engine's module, and adds one step after the import."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        """Run the module, then wrap its engine class. A broken nimble-moe only prints a warning."""
        self._loader.exec_module(module)
        try:
            from nimble_moe.deepspeed import wrap_engine

            wrap_engine(module.DeepSpeedEngine)
        except Exception as error:
            print(
                f'nimble-moe: "nimble" in a DeepSpeed config will be ignored ({error!r}). '
                "Reinstall nimble-moe, or set NIMBLE_HOOK=0.",
                file=sys.stderr,
            )
