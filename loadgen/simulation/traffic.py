"""Sending a workload to a simulated cluster, in the closed or open loop that `baton load` would use."""

from collections import deque
from functools import partial

from loadgen.load.config import WorkloadConfig
from loadgen.load.driver import Run
from loadgen.simulation.cluster import SimulatedCluster
from loadgen.simulation.request import SimulatedRequest
from loadgen.workload.plan import Conversation, Turn, Workload


class Traffic:
    """Fills `run` as the cluster's clock advances. A prompt is made only when it is sent."""

    def __init__(self, cluster: SimulatedCluster, config: WorkloadConfig, workload: Workload) -> None:
        self.run = Run(planned=len(workload.turns))
        self._cluster, self._workload, self._think_s = cluster, workload, config.think_time
        self._closed_loop = bool(config.streams)
        self._places = config.streams or config.concurrency or len(workload.conversations)
        self._waiting: deque[Conversation] = deque()
        for conversation in workload.conversations:
            cluster.clock.at(0 if self._closed_loop else conversation.arrival_s, self._arrive, conversation)

    def _arrive(self, conversation: Conversation) -> None:
        if self._places:
            self._places -= 1
            self._begin(conversation)
        else:
            self._waiting.append(conversation)
            self.run.held_back = not self._closed_loop

    def _begin(self, conversation: Conversation) -> None:
        due = self._cluster.clock.now if self._closed_loop else conversation.arrival_s
        self._send(conversation.turns, [], due)

    def _send(self, turns: tuple[Turn, ...], history: list[int], due: float) -> None:
        prompt = history + self._prompt(turns[0])
        on_end = partial(self._keep, turns[1:], history)
        self._cluster.submit(prompt, turns[0].output_tokens, at=due, on_end=on_end)

    def _keep(self, turns: tuple[Turn, ...], history: list[int], request: SimulatedRequest) -> None:
        record = request.record
        self.run.records.append(record)
        self.run.failed += bool(record.error)
        self.run.output_tokens += 0 if record.error else record.output_tokens
        if turns:
            if request.routed and not record.error:
                history = request.spec.prompt_ids + request.routed.tokens
            self._send(turns, history, record.ended + self._think_s)
        elif self._waiting:
            self._begin(self._waiting.popleft())
        else:
            self._places += 1

    def _prompt(self, turn: Turn) -> list[int]:
        """A user's own text gets an id for each word, so two prompts match for as long as their words do."""
        text = turn.verbatim
        if text is None:
            parts = [(passage.tokens, passage.key) for passage in turn.passages]
        else:
            words = (text if isinstance(text, str) else " ".join(each.content for each in text)).split()
            parts = [(self._workload.writer.counter.count(word), word) for word in words]
        ids: list[int] = []
        for tokens, key in parts:
            ids += self._cluster.passage(tokens, key)
        return ids
