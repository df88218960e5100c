"""What a worker counts. Most fields become the metric `baton_<name>_total{role}`."""

from dataclasses import dataclass, field


def _counter(meaning: str) -> float:
    return field(default=0, metadata={"meaning": meaning})


@dataclass(slots=True)
class Counters:
    steps: float = _counter("Forward passes.")
    step_sequences: float = _counter(
        "Sequences in forward passes. Divided by steps, it is the mean batch size."
    )
    queued_steps: float = _counter("Steps that ran while a request waited to start, summed over requests.")
    prefill_tokens: float = _counter("Prompt tokens really computed, recomputation included.")
    cached_tokens: float = _counter("Prompt tokens whose KV came from the prefix cache.")
    host_loaded_tokens: float = _counter("Tokens whose KV came from the host tier.")
    disk_loaded_tokens: float = _counter("Tokens whose KV came from the disk tier.")
    busy_seconds: float = _counter("Time that the engine spent on steps.")
    prompt_slots: float = _counter("Prompt tokens computed, and the padding beside them.")
    useful_slot_steps: float = _counter("Tokens sampled for a request that still wanted one.")
    held_slot_steps: float = _counter("Tokens sampled, also for finished requests in a batch slot.")
    speculative_proposed_tokens: float = _counter("Proposed tokens that a step verified.")
    speculative_accepted_tokens: float = _counter("Proposed tokens that were right.")
    preemptions: float = _counter("Sequences that lost their pages to older ones.")
    expired_leases: float = _counter("Requests dropped because their router went silent.")
    kv_transfer_bytes: float = _counter("Bytes of KV received from prefill workers.")
    kv_transfer_seconds: float = _counter("Time from copying each KV chunk out until its acknowledgement.")
    kv_transfers: float = _counter("KV chunks sent.")
