"""Post-training for masked diffusion language models.

The names in `__all__` are the public API; submodules are not. Each name is imported on first use, so that the
command line starts without torch.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rainbow_padding.api import encode, evaluate, generate, load, noise, padding_for, train
    from rainbow_padding.data.collator import PaddingCollator
    from rainbow_padding.data.padding import Padding, SchemeRule, Tail
    from rainbow_padding.data.tasks.task import Item, Task
    from rainbow_padding.errors import UserError
    from rainbow_padding.eval.core.results import Results
    from rainbow_padding.method.rl.estimators import Estimator, Method, StepMerge
    from rainbow_padding.method.sampler.loop import Generation

VERSION = "0.2.0"
__all__ = ["encode", "evaluate", "generate", "load", "noise", "padding_for", "train"]
__all__ += ["Generation", "Padding", "PaddingCollator", "Results", "UserError"]
# Users' own code builds on these.
__all__ += ["Estimator", "Item", "Method", "SchemeRule", "StepMerge", "Tail", "Task"]
# Each name is taken from the first of these modules that has it.
_MODULES = ("errors", "data.padding", "data.tasks.task", "data.collator", "api", "method.rl.estimators")

# A ZIP of the repository loses the links to data/, eval/, method/ and models/, which lie one folder up.
if not (Path(__file__).parent / "models" / "__init__.py").exists():
    __path__.append(str(Path(__file__).parents[1]))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "VERSION"]
