"""
Registers our algorithms as soon as ``rl_zoo3`` is imported, since the zoo has no plugin system.

The build installs this file as the top-level module ``_sb3_dqv_hook``, which a ``.pth`` file runs at every start of
Python. It must import nothing that Python has not loaded already.
"""

import os
import sys

SWITCH = "SB3_DQV_NO_HOOK"


def _register() -> None:
    try:
        from sb3_dqv.zoo import register

        register()
    except Exception as error:
        print(
            f"sb3-dqv could not attach to rl_zoo3, so --algo may not know its algorithms ({error!r}). "
            f"Set {SWITCH}=1 to stop trying.",
            file=sys.stderr,
        )


class ZooFinder:
    """Lets the other finders find ``rl_zoo3``, and adds the registration to its loading."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "rl_zoo3":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, ZooFinder) and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: "type(os)") -> None:  # type: ignore[valid-type]
                execute(module)
                if module.__name__ == name:
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    if os.environ.get(SWITCH, "") in ("", "0") and not any(isinstance(finder, ZooFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, ZooFinder())  # type: ignore[arg-type]
