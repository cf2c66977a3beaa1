"""lm-eval's requests as tokens. A query holds all that decides an answer but the model."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from rainbow_padding.cost import Work
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.errors import require
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.harness.config import LENGTH_NAMES
from rainbow_padding.eval.harness.settings import HarnessSettings
from rainbow_padding.files import digest
from rainbow_padding.method.likelihood import Tokens, closing
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.settings import SamplerSettings


@dataclass(frozen=True)
class LikelihoodSettings:
    mc_num: int
    cfg_scale: float
    is_check_greedy: bool
    seed: int


@dataclass(frozen=True)
class Query:
    """A query is a prompt to answer, or a prompt and an `answer` whose likelihood is wanted."""

    settings: SamplerSettings | LikelihoodSettings
    length: int
    """The model reads this many tokens in a pass."""
    prompt: Tokens
    answer: Tokens = ()
    repeat: int = 0

    @property
    def key(self) -> int:
        """The key fixes the random draws by content, so that batches, processes and a resume do not change them."""
        return int(digest(repr((self.prompt, self.answer, self.repeat)), 15), 16)


class QueryMaker:
    """A query maker tokenizes requests. The settings that the user has `given` win over those of a request's task."""

    def __init__(self, model: Model, settings: HarnessSettings, given: Mapping[str, Any]) -> None:
        self.model = model
        self.settings = settings
        self.given = given
        self.task_defaults: dict[str, Mapping[str, Any]] = {}
        """A task may have its own `LikelihoodSettings`, which are here under its name."""
        self.encoder = ChatEncoder(model.spec, settings.enable_thinking)
        self.max_length = min(settings.max_length or model.spec.context, model.spec.context)
        tokenizer: Any = model.spec.tokenizer
        candidates = (tokenizer.bos_token_id, tokenizer.cls_token_id, model.spec.tokens.eos)
        self._bos = next(token for token in candidates if token is not None)
        first_token = self.encoder.prompt([{"role": "user", "content": "?"}])[0]
        is_special = first_token in self.encoder.special_ids
        # lm-eval passes bare strings. One that the chat template wrote starts with this.
        self._chat_opening = self.encoder.decode([first_token], keep_special=True) if is_special else ""
        self._prompt = cache(self._encode_prompt)
        self._pair = cache(self._encode_pair)

    def queries_of(self, requests: Sequence[Instance]) -> list[list[Query]]:
        """Return each request's queries, or refuse the longest if it does not fit. It needs no weights."""
        repeats: Counter[int] = Counter()  # lm-eval asks for several samples by repeating a request
        by_request = []
        sources = {}
        for request in requests:
            by_request.append(self._queries(request, repeats[id(request)]))
            repeats[id(request)] += 1
            sources.update(dict.fromkeys(by_request[-1], request))
        if longest := max(sources, key=lambda query: query.length, default=None):
            self._check_fits(longest, f"{sources[longest].task_name}, document {sources[longest].doc_id}")
        return by_request

    def settings_of(self, request: Instance) -> SamplerSettings | LikelihoodSettings:
        sampler = self.settings.sampler
        if request.request_type != "generate_until":
            flags = {**self.task_defaults.get(request.task_name, {}), **self.given}
            return LikelihoodSettings(
                flags.get("mc_num", self.settings.mc_num),
                flags.get("cfg_scale", sampler.cfg_scale),
                flags.get("is_check_greedy", True) and request.request_type == "loglikelihood",
                sampler.seed,
            )
        options = request.args[1]
        flags = {name: options[name] for name in ("top_p", "top_k") if (options.get(name) or 0) > 0}
        if options.get("do_sample") is not False:
            flags["temperature"] = float(options.get("temperature", bool(options.get("do_sample"))))
        if lengths := [options[name] for name in LENGTH_NAMES if options.get(name)]:
            flags["gen_length"] = int(lengths[0])
        flags = {name: value for name, value in flags.items() if name not in self.given}
        return self.model.resolve(replace(sampler, **flags))

    def _queries(self, request: Instance, repeat: int) -> list[Query]:
        """Return a request's queries. Only a rolling likelihood has more than one."""
        settings = self.settings_of(request)
        if isinstance(settings, SamplerSettings):
            prompt = self._prompt(request.args[0])
            return [Query(settings, len(prompt) + settings.gen_length, prompt, repeat=repeat)]
        end = closing(self.model.spec)
        if request.request_type == "loglikelihood":
            pairs = [self._pair(*request.args[:2])]
        else:
            size = self.max_length - 1 - len(end)
            tokens = self.encoder.text(request.args[0])
            windows = map(make_disjoint_window, get_rolling_token_windows(tokens, self._bos, size, size // 2))
            pairs = [(tuple(prompt), tuple(answer)) for prompt, answer in windows]
        return [
            Query(settings, len(prompt + answer + end), prompt, answer, repeat) for prompt, answer in pairs
        ]

    def _check_fits(self, query: Query, name: str) -> None:
        generates = isinstance(query.settings, SamplerSettings)
        rest = f"the {'canvas' if generates else 'answer'} ({query.length - len(query.prompt)})"
        subject = f"{name}: the prompt ({len(query.prompt)} tokens) plus {rest}"
        fix = f"No prompt is cut. Lower --num_fewshot{' or --gen_length' if generates else ''}."
        self.model.spec.check_fits(query.length, subject, fix)
        require(query.length <= self.max_length, f"{subject} is over max_length ({self.max_length}). {fix}")

    def _encode_prompt(self, context: str) -> Tokens:
        if context.startswith(self._chat_opening):
            tokens = self.encoder.encode_rendered(context)
        else:
            tokens = [self._bos] * self.settings.add_bos_token + self.encoder.text(context)
        return tuple(tokens or [self._bos])

    def _encode_pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        if context.startswith(self._chat_opening):  # as in training, the answer is tokenized on its own
            return self._prompt(context), tuple(self.encoder.text(continuation))
        # LLaDA's rule: trailing white space belongs to the answer, which is tokenized in its context.
        prompt = self._prompt(context.rstrip())
        start = len(prompt) - self.settings.add_bos_token if context.strip() else 0
        answer = self.encoder.text(context + continuation)[start:] or self.encoder.text(continuation)
        return prompt, tuple(answer)


def work_by_prompt(queries: Iterable[Query]) -> dict[Tokens, Work]:
    """Return the most that each prompt's queries cost. Equal inputs run once, so one-token answers share a pass."""
    work = defaultdict[Tokens, Work](Work)
    has_shared_pass = set()
    for query in queries:
        settings = query.settings
        if isinstance(settings, SamplerSettings):
            work[query.prompt] += decoding_work(settings, [len(query.prompt)])
            continue
        passes = min(settings.mc_num, 2 ** len(query.answer) - 1)
        if len(query.answer) == 1:
            passes = int(query.prompt not in has_shared_pass)
            has_shared_pass.add(query.prompt)
        passes += len(query.answer) * settings.is_check_greedy
        work[query.prompt] += Work(1, passes, passes * query.length * (2 if settings.cfg_scale else 1))
    return work


def total_work(queries: Iterable[Query]) -> Work:
    return sum(work_by_prompt(queries).values(), Work())
