"""Makes DeepSpeed honour "nimble" in its config, in a script that never imports nimble-moe.

Every Python in the environment runs `watch` from nimble_moe_hook.pth. So does `import torch`, from
an entry point, for installs whose .pth files are not read, such as `pip install --target`. It only
waits for DeepSpeed's engine to be imported. NIMBLE_HOOK=0 switches it off.

This module stands outside the package, and imports nothing that Python has not loaded by itself.
"""

import os
import sys

TYPE_CHECKING = False  # typing takes longer to import than this hook may
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_ENGINE = "deepspeed.runtime.engine"


def watch() -> None:
    """It may be called any number of times."""
    off = os.environ.get("NIMBLE_HOOK", "").strip().lower() in ("0", "false", "no", "off")
    if not off and not is_watching():
        sys.meta_path.insert(0, _Watcher)


def is_watching() -> bool:
    return _Watcher in sys.meta_path


class _Watcher:
    """A finder that leaves the finding to the others, and acts once the engine's module has run."""

    asking = False  # another hook may ask all finders in turn too

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != _ENGINE or cls.asking:
            return None
        from importlib.util import find_spec

        cls.asking = True
        try:
            spec = find_spec(name)
        finally:
            cls.asking = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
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
