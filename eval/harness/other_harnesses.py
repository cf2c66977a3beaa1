"""The `model_args` of LLaDA's, Dream's, Fast-dLLM's and lm-eval's own models: their meaning, or a refusal."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rainbow_padding.console import warn
from rainbow_padding.errors import require
from rainbow_padding.flags import TRUTH

LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
ALIASES = {
    "cfg": "cfg_scale",
    "remasking": "alg",
    "pretrained": "model_path",
    "peft": "lora_path",
    "tokenizer": "tokenizer_path",
    "diffusion_steps": "steps",
} | dict.fromkeys(LENGTH_NAMES, "gen_length")
_WITHOUT_EFFECT = {
    "show_speed": "passes are always reported",
    "trust_remote_code": "no model's own code is run",
    "max_batch_size": "set batch_size",
}
_FIXED: dict[str, tuple[object, str]] = {
    "nll_type": ("mc", "Likelihoods are Monte Carlo estimates."),
    "log_type": ("ftb", "Likelihoods are of the answer, given the prompt."),
    "sampling_eps": (1e-3, "Dream's lowest mask rate is 0.001."),
    "classifier_free_guidance": (1, "For LLaDA's guidance set cfg_scale, where 0 is off."),
    "escape_until": (False, "To cut at no stop string, give --gen_kwargs 'until=[]'."),
    "factor": (None, "Use threshold or entropy_bound."),
    "save_dir": (None, "use_cache=FOLDER keeps answers, and --output_path results."),
    "parallelize": (False, "For several GPUs, use `accelerate launch`."),
    "apply_chat_template": (None, "Give it as the flag --apply_chat_template."),
}
"""Each of these has one value that describes what happens here, and advice for any other."""


def translate(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the arguments as our names and values. One name may come twice."""
    rest = dict(arguments)
    uses_cache = _switch(rest.get("use_cache"))
    dual_cache = rest.pop("dual_cache", False)
    require(_switch(dual_cache) is not None, f"dual_cache takes true or false, not {dual_cache!r}.")
    require(uses_cache or not _switch(dual_cache), "dual_cache needs use_cache=True. Or write cache=dual.")
    if uses_cache is not None:  # Fast-dLLM's switch, and not lm-eval's folder
        del rest["use_cache"]
        yield "cache", ("dual" if _switch(dual_cache) else "prefix") if uses_cache else "none"
    for name, value in rest.items():
        if name in _WITHOUT_EFFECT:
            warn(f"{name} has no effect: {_WITHOUT_EFFECT[name]}.")
        elif name in _FIXED:
            require(value in (None, _FIXED[name][0]), f"{name}={value} is not supported. {_FIXED[name][1]}")
        else:
            yield ALIASES.get(name, name), value


def implied(sources: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the defaults of Fast-dLLM's harness for Dream, which is known by its names for the model and the steps."""
    arguments = {name: value for source in sources for name, value in source.items()}
    if not arguments.keys() & {"pretrained", "diffusion_steps"}:
        return {}
    threshold = {"threshold": 0.9} if arguments.get("alg") == "confidence_threshold" else {}
    return threshold | ({"block_length": 32} if _switch(arguments.get("use_cache")) else {})


def _switch(value: object) -> bool | None:
    return TRUTH.get(str(value).lower())
