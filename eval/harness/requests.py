"""lm-eval's requests as tokens. A query holds all that decides a reply but the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import require
from rainbow_padding.eval.harness.other_harnesses import LENGTH_NAMES
from rainbow_padding.eval.harness.settings import HarnessSettings
from rainbow_padding.eval.scoring.keys import settings_key
from rainbow_padding.files import digest
from rainbow_padding.flags import precedence
from rainbow_padding.method.likelihood import Tokens, closing
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.spec import ModelSpec


@dataclass(frozen=True)
class Query:
    """A prompt to answer with `sampler`, or else an `answer` to score."""

    prompt: Tokens
    answer: Tokens = ()
    sampler: SamplerSettings | None = None
    repeat: int = 0

    @property
    def tokens(self) -> tuple[Tokens, Tokens, int]:
        return self.prompt, self.answer, self.repeat

    @cached_property
    def key(self) -> int:
        """Fixes the random draws by content, so that batches, processes and a resume do not change them."""
        return int(digest(repr(self.tokens), 15), 16)

    def name(self, scoring: object) -> str:
        """In the store. `scoring` are the settings of a likelihood."""
        return digest([self.tokens, self.sampler and settings_key(self.sampler), scoring], 32)


class QueryMaker:
    def __init__(
        self, spec: ModelSpec, padding: Padding, settings: HarnessSettings, given: Mapping[str, Any]
    ) -> None:
        self.spec, self.padding, self.settings, self.given = spec, padding, settings, given
        self.encoder = ChatEncoder(spec)
        self.limit = min(settings.max_length or spec.context, spec.context)
        tokenizer: Any = spec.tokenizer
        starts = (tokenizer.bos_token_id, tokenizer.cls_token_id, spec.tokens.eos)
        self._start: Tokens = (next(token for token in starts if token is not None),)
        first = self.encoder.prompt([{"role": "user", "content": "?"}])[0]
        is_marked = first in self.encoder.special_ids
        self._opening = self.encoder.decode([first], keep_special=True) if is_marked else ""
        self._prompts: dict[str, Tokens] = {}

    def __call__(self, kind: str, arguments: tuple[Any, ...]) -> list[Query]:
        """The queries of one request. Only a rolling likelihood has more than one."""
        if kind == "generate_until":
            return [Query(self._prompt(arguments[0]), sampler=self._sampler(arguments[1]))]
        if kind == "loglikelihood":
            return [self._pair(*arguments[:2])]
        size = self.limit - 1 - len(closing(self.spec))
        windows = get_rolling_token_windows(self.encoder.text(arguments[0]), self._start[0], size, size // 2)
        return [Query(tuple(prompt), tuple(answer)) for prompt, answer in map(make_disjoint_window, windows)]

    def length(self, query: Query) -> int:
        rest = query.sampler.gen_length if query.sampler else len(query.answer) + len(closing(self.spec))
        return len(query.prompt) + rest

    def check_fits(self, query: Query, name: str) -> None:
        length = self.length(query)
        rest = "the canvas" if query.sampler else "the answer"
        what = f"{name}: the prompt ({len(query.prompt)} tokens) plus {rest} ({length - len(query.prompt)})"
        fix = f"No prompt is cut. Lower --num_fewshot{' or --gen_length' if query.sampler else ''}."
        self.spec.check_fits(length, what, fix)
        require(length <= self.limit, f"{what} is {length} tokens, over max_length ({self.limit}). {fix}")

    def _is_chat(self, context: str) -> bool:
        """lm-eval passes bare strings. One that the chat template wrote starts with the template's mark."""
        return context.startswith(self._opening)

    def _prompt(self, context: str) -> Tokens:
        if context not in self._prompts:
            if self._is_chat(context):
                tokens = tuple(self.encoder.encode_rendered(context))
            else:
                tokens = self._start * self.settings.add_bos_token + tuple(self.encoder.text(context))
            self._prompts[context] = tokens or self._start
        return self._prompts[context]

    def _pair(self, context: str, continuation: str) -> Query:
        if self._is_chat(context):  # as in training, the answer is tokenized on its own
            return Query(self._prompt(context), tuple(self.encoder.text(continuation)))
        # LLaDA's rule: trailing white space belongs to the answer, which is tokenized in its context.
        prompt = self._prompt(context.rstrip())
        known = len(prompt) - self.settings.add_bos_token if context.strip() else 0
        answer = self.encoder.text(context + continuation)[known:] or self.encoder.text(continuation)
        return Query(prompt, tuple(answer))

    def _sampler(self, options: Mapping[str, Any]) -> SamplerSettings:
        """A task's generation options fill in what the user did not set."""
        wanted = {name: options[name] for name in ("top_p", "top_k") if (options.get(name) or 0) > 0}
        if options.get("do_sample") is not False:
            wanted["temperature"] = float(options.get("temperature", bool(options.get("do_sample"))))
        if lengths := [options[name] for name in LENGTH_NAMES if options.get(name)]:
            wanted["gen_length"] = int(lengths[0])
        flags = precedence(given=self.given, run={}, recipe=wanted)
        return replace(self.settings.sampler, **{name: flags[name] for name in wanted}).for_model(
            self.spec, self.padding
        )
