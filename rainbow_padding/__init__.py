"""Post-training for masked diffusion language models.

The names in `__all__` are the public API; submodules are not. Each name is imported on first use, so that the
command line starts without torch.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rainbow_padding.api import encode, generate, load, noise, padding_for
    from rainbow_padding.data.collator import PaddingCollator
    from rainbow_padding.data.padding import Padding, SchemeRule
    from rainbow_padding.errors import UserError
    from rainbow_padding.method.rl.estimators import Estimator, Method, StepMerge
    from rainbow_padding.method.sampler.loop import Generation

__all__ = [
    "Estimator",
    "Generation",
    "Method",
    "Padding",
    "PaddingCollator",
    "SchemeRule",
    "StepMerge",
    "UserError",
    "encode",
    "generate",
    "load",
    "noise",
    "padding_for",
]

VERSION = "0.2.0"
_HOMES = {
    "Estimator": "method.rl.estimators",
    "Method": "method.rl.estimators",
    "StepMerge": "method.rl.estimators",
    "SchemeRule": "data.padding",
    "Padding": "data.padding",
    "PaddingCollator": "data.collator",
    "UserError": "errors",
}

# A ZIP of the repository loses the links to data/, eval/, method/ and models/, which lie one folder up.
if not (Path(__file__).parent / "models" / "__init__.py").exists():
    __path__.append(str(Path(__file__).parents[1]))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
