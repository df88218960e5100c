"""A request as a simulated client sees it."""

from collections.abc import Callable
from itertools import pairwise

from cluster.errors import BatonError, ContextExceeded, InvalidRequest, Overloaded
from cluster.requests import TokenRequest
from loadgen.records import STAGES, Record
from loadgen.simulation.clock import VirtualClock
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request import RoutedRequest
from router.inputs import validation
from router.inputs.request import GenerationRequest
from router.inputs.validation import LengthLimit

# A record names a refusal as the HTTP client would.
_REFUSALS: dict[type[BatonError], str] = {
    InvalidRequest: "http_400",
    ContextExceeded: "http_400",
    Overloaded: "http_429",
}


class SimulatedRequest:
    """`record.chunks` has the time of each token. `routed` is None until a router accepts the request."""

    def __init__(
        self,
        spec: TokenRequest,
        scheduled: float,
        clock: VirtualClock,
        on_end: Callable[["SimulatedRequest"], None],
    ) -> None:
        self.spec = spec
        self.record = Record(
            scheduled, prompt_tokens=len(spec.prompt_ids), max_tokens=spec.max_tokens, counted_by_server=True
        )
        self.routed: RoutedRequest | None = None
        self.ended = False
        self._clock = clock
        self._on_end = on_end

    @property
    def worst_itl(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.record.chunks)), default=0.0)

    def send(self, dispatcher: Dispatcher, limit: LengthLimit) -> None:
        """Makes the checks that the router's service makes, in the same order."""
        spec, tokens = self.spec, len(self.spec.prompt_ids)
        self.record.sent = self._clock.now
        try:
            dispatcher.check_room(spec.background)
            validation.check_prompt_length("prompt", tokens, limit)
            validation.answer_length(
                GenerationRequest(prompts=[spec.prompt_ids], max_tokens=spec.max_tokens), tokens, limit
            )
            self.routed = dispatcher.open(spec)
        except BatonError as error:
            self.record.fail(_REFUSALS.get(type(error), "http_503"), error)
            self._end()
        else:
            self.routed.read_with(self._read)

    def abandon(self, kind: str, detail: str) -> None:
        """Closes the stream, as a client that gives up does."""
        if self.routed and not self.routed.ended:
            self.record.fail(kind, detail)
            self.routed.close()

    def _read(self) -> None:
        routed, record = self.routed, self.record
        assert routed
        if not routed.ended:
            record.chunks.append(self._clock.now)
            return
        record.output_tokens, record.cached_tokens = len(routed.tokens), routed.cached_tokens
        if routed.error:
            record.fail("stream_error" if routed.tokens else "http_503", routed.error)
        elif not record.error:
            timings = routed.timings()
            record.stages = {stage: getattr(timings, f"{stage}_seconds") for stage in STAGES}
            record.finish_reason = "stop" if routed.tokens[-1] in self.spec.stop_ids else "length"
        self._end()

    def _end(self) -> None:
        self.record.ended, self.ended = self._clock.now, True
        self._clock.after(0, self._on_end, self)  # The dispatcher must first finish the event that it is in.
