"""The lm-eval model, for LLaDA, Dream and masked LMs. Importing this file registers it.

To lm-eval it is always one process, and it shares out the work itself. lm-eval's own sharding draws other
few-shot examples for each process count, and pads short shards with repeats.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import lm_eval.models  # noqa: F401 (a model registered before this import would hide lm-eval's own)
import torch
from lm_eval._cli.utils import key_val_to_dict
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from rainbow_padding.console import Advance
from rainbow_padding.cost import Work, metered, skip
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.harness.requests import Query, QueryMaker
from rainbow_padding.eval.harness.settings import MODEL_NAMES, HarnessSettings, combine
from rainbow_padding.eval.harness.tasks import before_stop
from rainbow_padding.eval.scoring import old_keys
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.decoder import as_reply
from rainbow_padding.eval.scoring.keys import model_key
from rainbow_padding.eval.scoring.store import Replies, Reply, Store, complete
from rainbow_padding.files import digest
from rainbow_padding.flags import flatten, override, precedence
from rainbow_padding.method.likelihood import Likelihood, Pair, Tokens
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import decoding_work, report_steps
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import rows_per_batch
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import choose_device, choose_dtype, load_model, skeleton
from rainbow_padding.models.spec import read_spec

T = TypeVar("T")
Worker = Callable[[list[Query], Advance], Iterator[tuple[Query, Reply]]]


@register_model(*MODEL_NAMES)
class HarnessModel(LM):  # type: ignore[misc]
    """`model_args` are the fields of `HarnessSettings`. The weights are loaded when first needed.

    A `denoiser` that is already loaded runs in this process alone.
    """

    def __init__(
        self, denoiser: Denoiser | None = None, padding: Padding | None = None, /, **model_args: Any
    ):
        super().__init__()
        given = combine(model_args)
        settings = override(HarnessSettings(), given)
        self.processes = None if denoiser else Processes(settings.model.device)
        self.is_first = not (self.processes and self.processes.rank)
        self.spec = spec = denoiser.spec if denoiser else read_spec(settings.model)
        require(
            settings.mask_id in (None, spec.tokens.mask),
            f"mask_id is {settings.mask_id}, but {spec.name} masks with {spec.tokens.mask}. Leave it out.",
        )
        self.padding = padding = padding or Padding.for_decoding(spec, settings.padding)
        self._load = load = cache(lambda: denoiser or load_model(spec, settings.model))
        self._device = denoiser.device if denoiser else choose_device(settings.model.device)
        self._dtype = denoiser.dtype if denoiser else choose_dtype(skeleton(spec), settings.model.dtype)
        arm = Arm("", settings.model, spec, padding)
        self._key = cache(
            lambda: (
                model_key(spec, padding, arm.settings, self._dtype) if denoiser else self.on_first(arm.key)
            )
        )
        self._old_cache_name = cache(lambda: old_keys.cache_name(load(), padding, settings.model))
        if settings.use_cache:
            is_file = Path(settings.use_cache).expanduser().is_file()
            require(not is_file, f"use_cache {settings.use_cache} is a file. Name a folder.")
        self._configure(given)

    def _configure(self, given: Mapping[str, Any]) -> None:
        self.given, self.settings = given, override(HarnessSettings(), given)
        self.make_queries = QueryMaker(self.spec, self.padding, self.settings, given)
        self._made: dict[tuple[str, str], list[Query]] = {}
        self.replies: dict[str, dict[int, list[Reply]]] = defaultdict(lambda: defaultdict(list))
        """Task -> document -> the replies to its requests, each with its length and cost."""

    def on_first(self, action: Callable[[], T]) -> T:
        return self.processes.on_first(action) if self.processes else action()

    def with_defaults(self, **model_args: Any) -> Self:
        """A model on the same weights, with `model_args` for the settings that were not given."""
        return self.with_only(precedence(given=self.given, run={}, recipe=combine(model_args)))

    def with_only(self, given: Mapping[str, Any]) -> Self:
        """A model on the same weights, with these settings."""
        other = copy.copy(self)
        other._configure(given)
        return other

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(key_val_to_dict(arg_string.strip()), additional_config)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        extra = {name: (additional_config or {}).get(name) for name in ("batch_size", "device")}
        if extra["device"] == "cuda:0":  # lm-eval's default, which suits neither a CPU nor a second process
            extra["device"] = None
        return cls(**extra | dict(arg_dict))

    def set_cache_hook(self, cache_hook: object) -> None:
        raise UserError(
            "lm-eval's cache would give one model's answers to another. Put use_cache=FOLDER in model_args."
        )

    @property
    def tokenizer_name(self) -> str:
        return self.make_queries.encoder.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str:
        return str(self.spec.tokenizer.chat_template or "")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self.make_queries.encoder.render(chat_history)
        return self.make_queries.encoder.render(chat_history[:-1], prefill=chat_history[-1]["content"])

    def get_model_info(self) -> dict[str, Any]:
        on_gpu = self._device.type == "cuda"
        return {
            "model_source": self.spec.source,
            "model_family": self.spec.family.name,
            "adapter": self.spec.adapter and str(self.spec.adapter),
            "scheme": self.padding.scheme,
            "pad_ids": list(self.padding.pad_ids),
            "device": torch.cuda.get_device_name(self._device) if on_gpu else "cpu",
            "dtype": str(self._dtype).removeprefix("torch."),
            "processes": self.processes.count if self.processes else 1,
        }

    def resolved(self, request: Instance) -> dict[str, Any]:
        """The settings that decide the answer to `request`."""
        if request.request_type == "generate_until":
            return flatten(self.queries(request)[0].sampler)
        settings, sampler = self.settings, self.settings.sampler
        greedy = settings.is_check_greedy is not False and request.request_type == "loglikelihood"
        return {
            "mc_num": settings.mc_num,
            "cfg_scale": sampler.cfg_scale,
            "is_check_greedy": greedy,
            "seed": sampler.seed,
        }

    def check(self, requests: Iterable[Instance]) -> None:
        """Refuse requests that do not fit, naming the longest. It needs no weights."""
        queries = [(query, request) for request in requests for query in self.queries(request)]
        if queries:
            query, request = max(queries, key=lambda entry: self.make_queries.length(entry[0]))
            self.make_queries.check_fits(query, f"{request.task_name}, document {request.doc_id}")

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts = []
        for request, (reply,) in zip(requests, self._reply(requests, self._generate), strict=True):
            texts.append(before_stop(reply["generation"]["text"], request.args[1]))
            reply["text"] = texts[-1]  # what is graded
        return texts

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [(reply["log_likelihood"], reply["is_greedy"]) for (reply,) in self._likelihoods(requests)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [
            sum(window["log_likelihood"] for window in windows) for windows in self._likelihoods(requests)
        ]

    def _generate(self, queries: list[Query], advance: Advance) -> Iterator[tuple[Query, Reply]]:
        for settings in dict.fromkeys(query.sampler for query in queries):
            assert settings
            alike = [query for query in queries if query.sampler == settings]
            sampler = Sampler(self._load(), settings, self.padding)
            prompts, keys = [query.prompt for query in alike], [query.key for query in alike]
            for index, found in sampler.stream(prompts, keys, report_steps(advance)):
                yield alike[index], as_reply(found)

    def _likelihoods(self, requests: list[Instance]) -> list[list[Reply]]:
        if not requests:
            return []
        resolved = self.resolved(requests[0])

        def score(queries: list[Query], _: Advance) -> Iterator[tuple[Query, Reply]]:
            flags, denoiser = self.settings.sampler, self._load()
            pairs = [Pair(query.prompt, query.answer, query.key) for query in queries]
            width = max((len(pair.prompt) + len(pair.answer) for pair in pairs), default=1)
            rows = rows_per_batch(replace(flags, cache="none"), width, denoiser.device.type)
            model = Likelihood(denoiser, self.settings.mc_num, flags.cfg_scale, rows, flags.seed)
            for index, (value, passes) in model.stream(pairs):
                greedy, more = model.is_greedy(pairs[index]) if resolved["is_check_greedy"] else (False, 0)
                reply = {"log_likelihood": value, "is_greedy": greedy, "forward_passes": passes + more}
                yield queries[index], reply

        return self._reply(requests, score, resolved)

    def queries(self, request: Instance) -> list[Query]:
        name = request.request_type, digest(repr(request.args), 32)
        if name not in self._made:
            self._made[name] = self.make_queries(request.request_type, request.args)
        return self._made[name]

    def _reply(self, requests: list[Instance], work: Worker, scoring: object = None) -> list[list[Reply]]:
        """For each request, the replies to its queries."""
        self.check(requests)
        repeats: Counter[int] = Counter()  # lm-eval asks for several samples by repeating a request
        queries = []
        for request in requests:
            queries.append([replace(query, repeat=repeats[id(request)]) for query in self.queries(request)])
            repeats[id(request)] += 1
        names = {query: query.name(scoring) for some in queries for query in some}
        found = self._run(names, work, scoring) if names else {}
        replies = [[dict(found[query]) for query in some] for some in queries]
        for request, some in zip(requests, replies, strict=True):
            self.replies[request.task_name][request.doc_id] += some
        return replies

    def work(self, requests: Iterable[Instance]) -> Work:
        """What answering them takes at most. It needs no weights."""
        return sum(self._work(one for request in requests for one in self.queries(request)).values(), Work())

    def _work(self, queries: Iterable[Query]) -> dict[Tokens, Work]:
        """For each prompt. Equal inputs run once, so its one-token answers share a pass."""
        settings, work, has_shared_pass = self.settings, defaultdict[Tokens, Work](Work), set()
        for query in queries:
            if query.sampler:
                work[query.prompt] += decoding_work(query.sampler, [len(query.prompt)])
                continue
            passes = min(settings.mc_num, 2 ** len(query.answer) - 1)
            if len(query.answer) == 1:
                passes = int(query.prompt not in has_shared_pass)
                has_shared_pass.add(query.prompt)
            passes += len(query.answer) * (settings.is_check_greedy is not False)
            tokens = self.make_queries.length(query) * (2 if settings.sampler.cfg_scale else 1)
            work[query.prompt] += Work(1, passes, passes * tokens)
        return work

    def _run(self, names: Mapping[Query, str], worker: Worker, scoring: object) -> dict[Query, Reply]:
        """Look each query up in the store, and share out the rest between the processes."""

        def answer(missing: list[Query]) -> Replies[Query]:
            skip(sum(self._work(names.keys() - missing).values(), Work()))
            if not missing:
                return
            self._load()  # before the progress bar, since loading shows its own
            # The queries of one prompt stay together, since they can share passes.
            work = self._work(missing)
            tokens = {prompt: one.tokens for prompt, one in work.items()}
            my_prompts = set(self.processes.even_share(tokens) if self.processes else tokens)
            mine = [query for query in missing if query.prompt in my_prompts]
            with metered("Evaluating", len(mine), sum(work.values(), Work())) as advance:
                for query, reply in worker(mine, advance):
                    yield query, reply
                    advance()

        store = None
        if folder := self.settings.use_cache:
            store = Store(Path(folder).expanduser() / digest([self._key(), self._device.type]))
            self._adopt_old_replies(store, names, scoring)
        return complete(store, names, answer, self.processes)

    def _adopt_old_replies(self, store: Store, names: Mapping[Query, str], scoring: object) -> None:
        """Replies that are found under their old names are stored under the new ones too.

        An old name hashes all of the weights, so only the first process looks for it.
        """
        folder = store.folder.parent
        if not (self.is_first and any(folder.glob(old_keys.CACHE_PATTERN))):
            return
        found = store.find(set(names.values()))
        renamed = {
            old: name
            for query, name in names.items()
            if name not in found
            for old in old_keys.reply_names(query.tokens, query.sampler, scoring)
        }
        if renamed:
            for old_name, reply in Store(folder / self._old_cache_name()).find(renamed).items():
                store.add(renamed[old_name], reply)
