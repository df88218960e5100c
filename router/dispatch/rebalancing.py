"""Finding the requests that wait on one worker while another could start them. It changes nothing."""

from collections.abc import Iterable
from copy import copy

from router.dispatch.attempt import Attempt, Queued
from router.dispatch.fleet import LoadEstimate, Worker, WorkerRoom


def attempts_to_recall(pool: list[Worker], attempts: Iterable[Attempt]) -> list[Attempt]:
    """`attempts` come oldest first, and are read only as far as a worker of `pool` has room."""
    if not any(worker.room[-1].waiting for worker in pool):
        return []
    rooms = {
        worker: [copy(room) for room in worker.room] for worker in pool if _is_open(worker, worker.room[0])
    }
    recalls = []
    for attempt in attempts if rooms else ():
        queued, request = attempt.queued, attempt.request
        if not queued or queued.worker not in pool or queued.serial > queued.worker.reported_serial:
            continue
        for target, room in rooms.items():
            load = request.load_on(target, cautious=True)
            if _should_move(queued, target, room[load.background], load):
                for each in room[load.background :]:
                    each.add(load)
                if not _is_open(target, room[0]):
                    del rooms[target]
                if not queued.recalled:  # One that is on its way back still takes the room.
                    recalls.append(attempt)
                break
        if not rooms:
            break
    return recalls


def _is_open(worker: Worker, room: WorkerRoom) -> bool:
    """Whether a request that fits would start in the worker's next step."""
    has_tokens = worker.role == "decode" or 2 * room.prompt_tokens < worker.member.profile.max_step_tokens
    return has_tokens and not room.waiting and room.holds(1)


def _should_move(queued: Queued, target: Worker, room: WorkerRoom, load: LoadEstimate) -> bool:
    if target is queued.worker or not (_is_open(target, room) and room.holds(load.kv_tokens)):
        return False
    # If only other prompts hold it up, its cached prefix may save more than the wait costs.
    source = queued.worker.room[load.background]
    waits_for_room = source.free_kv_tokens < 0 or source.free_batch_slots < 0
    return waits_for_room or load.prompt_tokens <= source.prompt_tokens
