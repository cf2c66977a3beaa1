"""The lm-eval model, for LLaDA, Dream and masked LMs. Importing this file registers it.

To lm-eval it is always one process, and it shares out the work itself. lm-eval's own sharding draws other
few-shot examples for each process count, and pads short shards with repeats.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import lm_eval.models  # noqa: F401 (a model registered before this import would hide lm-eval's own)
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import simple_parse_args_string

from rainbow_padding.console import progress, say
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import UserError, require
from rainbow_padding.eval.harness.jobs import Job, JobMaker, digest
from rainbow_padding.eval.harness.settings import MODEL_NAMES, HarnessSettings, combine
from rainbow_padding.eval.harness.store import Answer, Store, fingerprint
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.likelihood import Likelihood, Pair
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import load_model
from rainbow_padding.models.spec import read_spec

Worker = Callable[[list[Job]], Iterator[tuple[Job, Answer]]]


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
        self._fingerprint = cache(lambda: fingerprint(load(), padding, settings.model))
        self._configure(given)

    def _configure(self, given: Mapping[str, Any]) -> None:
        self.given, self.settings = given, override(HarnessSettings(), given)
        self.make_jobs = JobMaker(self.spec, self.padding, self.settings, given)
        self.jobs: dict[tuple[str, str], list[Job]] = {}
        self.answers: dict[str, dict[int, list[Answer]]] = defaultdict(lambda: defaultdict(list))
        """Task -> document -> the answers to its requests, each with its length and cost."""

    def with_defaults(self, **model_args: Any) -> Self:
        """A model on the same weights, with `model_args` for the settings that were not given."""
        other = copy.copy(self)
        other._configure(combine(model_args) | dict(self.given))
        return other

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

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
        return self.make_jobs.encoder.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str:
        return str(self.spec.tokenizer.chat_template or "")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if add_generation_prompt:
            return self.make_jobs.encoder.render(chat_history)
        return self.make_jobs.encoder.render(chat_history[:-1], prefill=chat_history[-1]["content"])

    def get_model_info(self) -> dict[str, Any]:
        model = self._load()
        on_gpu = model.device.type == "cuda"
        return {
            "model_source": self.spec.source,
            "model_family": self.spec.family.name,
            "adapter": self.spec.adapter and str(self.spec.adapter),
            "scheme": self.padding.scheme,
            "pad_ids": list(self.padding.pad_ids),
            "device": torch.cuda.get_device_name(model.device) if on_gpu else "cpu",
            "dtype": str(model.dtype).removeprefix("torch."),
            "processes": self.processes.count if self.processes else 1,
        }

    def resolved(self, request: Instance) -> dict[str, Any]:
        """The settings that decide the answer to `request`."""
        if request.request_type == "generate_until":
            return flatten(self._jobs(request)[0].sampler)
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
        jobs = [(job, request) for request in requests for job in self._jobs(request)]
        if jobs:
            job, request = max(jobs, key=lambda entry: self.make_jobs.length(entry[0]))
            self.make_jobs.check_fits(job, f"{request.task_name}, document {request.doc_id}")

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts = []
        for request, (answer,) in zip(requests, self._answer(requests, self._generate), strict=True):
            until, text = request.args[1].get("until") or [], answer["generation"]["text"]
            stops = filter(None, [until] if isinstance(until, str) else until)
            texts.append(text[: min((text.find(stop) for stop in stops if stop in text), default=None)])
            answer["is_empty"] = not texts[-1].strip()
        return texts

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [(answer["log_likelihood"], answer["is_greedy"]) for (answer,) in self._likelihoods(requests)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [
            sum(window["log_likelihood"] for window in windows) for windows in self._likelihoods(requests)
        ]

    def _generate(self, jobs: list[Job]) -> Iterator[tuple[Job, Answer]]:
        for settings in dict.fromkeys(job.sampler for job in jobs):
            assert settings
            alike = [job for job in jobs if job.sampler == settings]
            sampler = Sampler(self._load(), settings, self.padding)
            for index, found in sampler.stream([job.prompt for job in alike], [job.key for job in alike]):
                yield alike[index], {"generation": asdict(found), "forward_passes": found.forward_passes}

    def _likelihoods(self, requests: list[Instance]) -> list[list[Answer]]:
        if not requests:
            return []
        resolved = self.resolved(requests[0])

        def score(jobs: list[Job]) -> Iterator[tuple[Job, Answer]]:
            flags, pairs = self.settings.sampler, [Pair(job.prompt, job.answer, job.key) for job in jobs]
            model = Likelihood(
                self._load(), self.settings.mc_num, flags.cfg_scale, flags.batch_size, flags.seed
            )
            for index, (value, passes) in model.stream(pairs):
                greedy, more = model.is_greedy(pairs[index]) if resolved["is_check_greedy"] else (False, 0)
                yield (
                    jobs[index],
                    {"log_likelihood": value, "is_greedy": greedy, "forward_passes": passes + more},
                )

        return self._answer(requests, score, resolved)

    def _jobs(self, request: Instance) -> list[Job]:
        name = request.request_type, digest(request.args)
        if name not in self.jobs:
            self.jobs[name] = self.make_jobs(request.request_type, request.args)
        return self.jobs[name]

    def _answer(self, requests: list[Instance], work: Worker, settings: object = None) -> list[list[Answer]]:
        """For each request, the answers to its jobs."""
        self.check(requests)
        repeats: Counter[int] = Counter()  # lm-eval asks for several samples by repeating a request
        jobs = []
        for request in requests:
            jobs.append([replace(job, repeat=repeats[id(request)]) for job in self._jobs(request)])
            repeats[id(request)] += 1
        names = {
            job: digest(job.prompt, job.answer, job.repeat, _without_batch_size(job), settings)
            for some in jobs
            for job in some
        }
        found = self._run(names, work) if names else {}
        answers = [[dict(found[names[job]]) for job in some] for some in jobs]
        for request, some in zip(requests, answers, strict=True):
            self.answers[request.task_name][request.doc_id] += some
        return answers

    def _run(self, names: Mapping[Job, str], work: Worker) -> dict[str, Answer]:
        """Look each job up in the store, and share out the rest between the processes."""
        folder = self.settings.use_cache
        self._load()  # before the progress bar, since loading shows its own
        store = Store(Path(folder).expanduser() / self._fingerprint()) if folder else None
        found = self._gather(store.find(set(names.values())) if store else {})
        if found:
            say(f"Resuming: {len(found):,} of {len(names):,} answers are already in {folder}.")
        waiting = [job for job, name in names.items() if name not in found]
        # The jobs of one prompt stay together, since they can share passes.
        prompts = sorted(dict.fromkeys(job.prompt for job in waiting), key=len)
        my_prompts = set(self.processes.share(prompts) if self.processes else prompts)
        mine, done = [job for job in waiting if job.prompt in my_prompts], {}
        with progress("Evaluating", len(mine)) as advance:
            for job, answer in work(mine):
                done[names[job]] = answer
                if store:
                    store.add(names[job], answer)
                advance()
        return found | self._gather(done)

    def _gather(self, mine: dict[str, Answer]) -> dict[str, Answer]:
        parts: Sequence[dict[str, Answer]] = self.processes.gather(mine) if self.processes else [mine]
        return {name: answer for part in parts for name, answer in part.items()}


def _without_batch_size(job: Job) -> object:
    return job.sampler and replace(job.sampler, batch_size=1)
