"""The lm-eval model, for LLaDA, Dream and masked LMs. Importing this file registers it.

To lm-eval it is always one process, and it shares out the work itself. lm-eval's own sharding draws other
few-shot examples for each process count, and pads short shards with repeats.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import lm_eval.models  # noqa: F401 (a model registered before this import would hide lm-eval's own)
from lm_eval._cli.utils import key_val_to_dict
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from rainbow_padding.cost import Work, metered, skip
from rainbow_padding.data.tasks.task import cut_answer, without_thinking
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.core.answers import Answer, AnswerStore, NamedAnswers
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.core.results import answer_row
from rainbow_padding.eval.harness.config import combine
from rainbow_padding.eval.harness.requests import (
    LikelihoodSettings,
    Query,
    QueryMaker,
    total_work,
    work_by_prompt,
)
from rainbow_padding.eval.harness.settings import MODEL_NAMES, HarnessSettings
from rainbow_padding.eval.harness.tasks import before_stop
from rainbow_padding.files import digest
from rainbow_padding.flags import from_values
from rainbow_padding.method.likelihood import Likelihood, Pair
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Generation
from rainbow_padding.method.sampler.settings import SamplerSettings, rows_per_batch

Arguments = Mapping[str, Any]


@register_model(*MODEL_NAMES)
class HarnessModel(LM):  # type: ignore[misc]
    """Its `model_args` are the fields of `HarnessSettings`. The weights are loaded when an answer is missing."""

    def __init__(self, **model_args: Any):
        super().__init__()
        self.given = combine(model_args)
        self.settings = from_values(HarnessSettings, self.given)
        self.processes = Processes(self.settings.model.device)
        self.model = Model.read(self.settings.model, self.settings.padding)
        self.model.needs_template = False  # until lm-eval applies one
        self.spec = self.model.spec
        require(
            self.settings.mask_id in (None, self.spec.tokens.mask),
            f"mask_id is {self.settings.mask_id}, but the model masks with {self.spec.tokens.mask}. Leave it out.",
        )
        folder = Path(self.settings.use_cache).expanduser() if self.settings.use_cache else None
        require(not (folder and folder.is_file()), f"use_cache {folder} is a file. Name a folder.")
        self.store = AnswerStore(folder, self.processes)
        self.query_maker = QueryMaker(self.model, self.settings, self.given)
        self._answers: dict[Query, Answer] = {}

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Arguments | None = None) -> Self:
        return cls.create_from_arg_obj(key_val_to_dict(arg_string.strip()), additional_config)

    @classmethod
    def create_from_arg_obj(cls, arg_dict: Arguments, additional_config: Arguments | None = None) -> Self:
        extra = {name: (additional_config or {}).get(name) for name in ("batch_size", "device")}
        if extra["device"] == "cuda:0":  # lm-eval's default, which suits neither a CPU nor a second process
            extra["device"] = None
        return cls(**extra | dict(arg_dict))

    def set_cache_hook(self, cache_hook: object) -> None:
        raise UserError("lm-eval's cache would mix up models' answers. Put use_cache=FOLDER in model_args.")

    @property
    def tokenizer_name(self) -> str:
        return self.query_maker.encoder.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str:
        return str(self.spec.tokenizer.chat_template or "")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        self.spec.require_template()
        if add_generation_prompt:
            return self.query_maker.encoder.render(chat_history)
        return self.query_maker.encoder.render(chat_history[:-1], prefill=chat_history[-1]["content"])

    def get_model_info(self) -> dict[str, Any]:
        facts = {"model": MODEL_NAMES[0], "model_source": self.spec.source, "processes": self.processes.count}
        return self.model.describe() | facts | {"pad_ids": list(self.model.padding.pad_ids)}

    def generate_until(self, requests: list[Instance]) -> list[str]:
        return [answer["text"] for (answer,) in self.answers_to(requests)]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [(answer["log_likelihood"], answer["is_greedy"]) for (answer,) in self.answers_to(requests)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [sum(window["log_likelihood"] for window in windows) for windows in self.answers_to(requests)]

    def answers_to(self, requests: Sequence[Instance]) -> list[list[Answer]]:
        """Return the answers to each request's queries. A text is cut down to what is graded."""
        by_request = self.query_maker.queries_of(requests)
        self.answer(list(chain(*by_request)))
        all_answers = [[dict(self._answers[query]) for query in queries] for queries in by_request]
        for request, answers in zip(requests, all_answers, strict=True):
            if request.request_type == "generate_until":
                answers[0]["text"] = before_stop(answers[0]["text"], request.args[1])
        return all_answers

    def answer(self, queries: Sequence[Query]) -> None:
        """Get the answers that this object does not hold yet. For those, all processes must call it together."""
        missing = [query for query in dict.fromkeys(queries) if query not in self._answers]
        for settings in dict.fromkeys(query.settings for query in missing):
            alike = [query for query in missing if query.settings == settings]
            if isinstance(settings, SamplerSettings):
                prompts = [query.prompt for query in alike]
                keys = [query.key for query in alike]
                generations = self.store.generate(self.model, settings, prompts, "Evaluating", samples=keys)
                self._answers.update(zip(alike, map(self._answer_row, generations), strict=True))
            else:
                self._answers.update(self._likelihoods(settings, alike))

    def _answer_row(self, generation: Generation) -> Answer:
        """Cut off the thinking. Its end is looked for among the tokens first, since the text has no special ones."""
        end = self.settings.think_end_token
        end_id = int(end) if end.isdecimal() else self.spec.tokenizer.added_tokens_encoder.get(end)
        text = generation.text
        if places := [place for place, token in enumerate(generation.output_ids) if token == end_id]:
            text = self.query_maker.encoder.decode(generation.output_ids[places[-1] + 1 :]).lstrip()
        text = without_thinking(cut_answer(text, keep_thinking=True), "</think>" if end.isdecimal() else end)
        return answer_row(generation) | {"text": text}

    def _likelihoods(self, settings: LikelihoodSettings, queries: list[Query]) -> dict[Query, Answer]:
        query_of = {digest([query.prompt, query.answer, query.repeat], 32): query for query in queries}
        planned_work = total_work(queries)

        def estimate(missing: list[str]) -> NamedAnswers:
            work = work_by_prompt(query_of[name] for name in missing)
            work_left = sum(work.values(), Work())
            skip(Work(tokens=planned_work.tokens - work_left.tokens))
            if not missing:
                return
            denoiser = self.model.load()  # also with an empty share: under FSDP, each holds a part of it
            # The queries of one prompt stay together, since they can share passes.
            prompts = set(self.processes.even_share({prompt: cost.tokens for prompt, cost in work.items()}))
            share = [name for name in missing if query_of[name].prompt in prompts]
            pairs = [Pair(query_of[name].prompt, query_of[name].answer, query_of[name].key) for name in share]
            width = max((len(pair.prompt) + len(pair.answer) for pair in pairs), default=1)
            rows = rows_per_batch(replace(self.settings.sampler, cache="none"), width, denoiser.device.type)
            likelihood = Likelihood(denoiser, settings.mc_num, settings.cfg_scale, rows, settings.seed)
            with metered("Evaluating", len(share), work_left) as advance:
                for index, (value, passes) in likelihood.stream(pairs):
                    answer = {"log_likelihood": value, "is_greedy": False, "forward_passes": passes}
                    if settings.is_check_greedy:
                        answer["is_greedy"], greedy_passes = likelihood.is_greedy(pairs[index])
                        answer["forward_passes"] += greedy_passes
                    yield share[index], answer
                    advance()

        answers = self.store.complete(self.model, asdict(settings), list(query_of), estimate)
        return {query: answers[name] for name, query in query_of.items()}
