"""What every handler uses: the host's models, the engine, and the fields of a client's payload."""

from collections.abc import AsyncGenerator, Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from minigpt import errors
from minigpt.engine import limits
from minigpt.engine.engine import Engine
from minigpt.errors import LANGUAGES, InputError, format_value, validate_choice, validate_int
from minigpt.experiments import builders, prompts
from minigpt.experiments.completions import TokenScore, compute_mean_surprise
from minigpt.experiments.prompts import Prompt
from minigpt.experiments.requests import GenerationRequest, ScoringRequest, Task
from minigpt.models.info import ModelInfo
from minigpt.settings import PRESETS
from minigpt.text.metrics import ReferenceMetrics
from minigpt.ui.server.gradio_internals import get_current_call, is_client_disconnected
from minigpt.ui.server.middleware import PendingCalls

JsonResponse = dict[str, Any]

_REQUEST_OPTIONS = ("chat", "max_new_tokens", "seed", "runs", "first_tokens")


class Payload(dict[str, Any]):
    """JSON from a client: any key may be missing or hold anything."""

    def get_optional_int(self, name: str, low: int, high: float) -> int | None:
        value = self.get(name)
        return None if value is None else validate_int(name, value, low, high)

    def get_int_list(self, name: str, max_length: int, high: int) -> list[int]:
        values = self.get(name, [])
        if not isinstance(values, list) or len(values) > max_length:
            expected = f"list (len <= {max_length})"
            raise InputError("request", name=name, type=expected, value=format_value(values))
        return [validate_int(name, value, 0, high) for value in values]

    def get_text(self, name: str) -> Any:
        return "" if self.get(name) is None else self[name]

    def get_presets(self) -> dict[str, Any]:
        """The knobs of A-F, with those that the user has `pinned` instead."""
        pinned = self.get("pinned", {})
        if not (isinstance(pinned, dict) and pinned.keys() <= PRESETS.keys()):
            value = format_value(pinned)
            raise InputError("request", name="pinned", type="dict (keys A-F)", value=value)
        return builders.PRESET_KNOBS | pinned

    def get_language(self) -> str:
        return validate_choice("language", self.get("language", "en"), LANGUAGES)


@dataclass(frozen=True)
class AppContext:
    engine: Engine
    models: Mapping[str, ModelInfo]  # by public name
    pending_calls: PendingCalls = field(default_factory=PendingCalls)
    # By model: a weights version, and the reference surprise measured for it.
    _surprises: dict[str, tuple[int, float | None]] = field(default_factory=dict)

    def get_default_model(self, language: str = "en") -> str:
        """The host's first model. If that is the English one, a page prefers its language's."""
        first = next(iter(self.models))
        english, preferred = (
            errors.load_catalog(code)["language.model"] for code in ("en", language)
        )
        return preferred if first == english and preferred in self.models else first

    def get_model_name(self, payload: Payload) -> str:
        name = payload.get("model")
        if name is None:
            return self.get_default_model()
        return validate_choice("model", name, self.models)

    def admit_payload(self, payload: Payload) -> ModelInfo:
        """Check the server's limits, and return the requested model."""
        limits.check_arguments(payload)
        return self.models[self.get_model_name(payload)]

    def build_prompt(self, payload: Payload) -> tuple[ModelInfo, Prompt]:
        info, text = self.admit_payload(payload), payload.get_text("prompt")
        return info, prompts.build_prompt(info, text, payload.get("chat", True))

    def build_truncated_prompt(self, payload: Payload) -> tuple[ModelInfo, Prompt]:
        """The prompt that the page's completions continue."""
        info, prompt = self.build_prompt(payload)
        return info, prompts.truncate_prompt(info, prompt, payload.get("max_new_tokens"))

    def build_request(
        self, builder: Callable[..., GenerationRequest], payload: Payload, *args: Any, **kwargs: Any
    ) -> GenerationRequest:
        """Call a builder of experiments/ with the payload's model, prompt and options."""
        options = {name: payload[name] for name in _REQUEST_OPTIONS if name in payload} | kwargs
        return builder(self.admit_payload(payload), payload.get_text("prompt"), *args, **options)

    async def _wait_for_fetch(self) -> None:
        if call := get_current_call():
            await self.pending_calls.wait_for_fetch(*call)

    async def _run_task(self, task: Task) -> list[Any]:
        await self._wait_for_fetch()
        return await self.engine.run_task(task, is_client_disconnected)

    async def run_forward(
        self, function: str, info: ModelInfo, ids: Sequence[int], *args: Any
    ) -> Any:
        """The result of a worker function that makes one forward pass over `ids`."""
        gflop = info.size.estimate_gflop(len(ids), 1, 1)
        return (await self._run_task(Task(function, info.name, (ids, *args), gflop)))[0]

    async def run_scoring(self, request: ScoringRequest) -> dict[str, Any]:
        """A record for each token, and their mean surprise."""
        scores: list[TokenScore] = []
        if count := len(request.token_ids):
            limits.check_cost(request.gflop, request.info)
            task = Task("score_tokens", request.info.name, request.arguments, request.gflop, count)
            scores = await self._run_task(task)
        surprise = compute_mean_surprise([score.surprise for score in scores])
        return {"tokens": request.to_records(scores), "surprise": surprise}

    async def get_reference_surprise(self, info: ModelInfo) -> float | None:
        """Real text's surprise. A wrapped model's is measured when its weights change."""
        if not info.validation_windows:
            return info.reference.surprise
        version = await self.engine.get_weights_version()
        if self._surprises.get(info.name, (None,))[0] != version:
            gflop = sum(info.size.estimate_gflop(len(w), 1, 1) for w in info.validation_windows)
            task = Task("compute_reference_surprise", info.name, (), gflop)
            (surprise,) = await self.engine.run_task(task)
            self._surprises[info.name] = version, surprise
        return self._surprises[info.name][1]

    async def get_reference(self, info: ModelInfo, length: int) -> ReferenceMetrics:
        """The metrics of `length` characters of real text."""
        return replace(info.get_reference(length), surprise=await self.get_reference_surprise(info))

    def stream_request(
        self, request: GenerationRequest, foreground: Container[int] = ()
    ) -> AsyncGenerator[None, None]:
        return self.engine.stream_request(request, foreground, is_client_disconnected)

    async def run_request(self, request: GenerationRequest) -> GenerationRequest:
        await self._wait_for_fetch()
        async for _ in self.stream_request(request):
            pass
        return request
