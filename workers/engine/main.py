"""One rank's process. Its only argument is an inherited socket to its supervisor, which it never outlives."""

import gc
import logging
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from cluster.errors import BatonError
from protos.rank_pb2 import RankLaunch, RankStarted


def main() -> None:
    supervisor = Connection(int(sys.argv[1]))
    launch = RankLaunch.FromString(supervisor.recv_bytes())
    threading.Thread(target=_exit_with, args=(supervisor,), daemon=True).start()
    logging.basicConfig(
        level=logging.INFO, format=f"%(asctime)s {launch.worker_id}/{launch.rank} %(message)s"
    )
    try:
        _serve(launch, supervisor)
    except BatonError as error:
        supervisor.send_bytes(RankStarted(failure=str(error)).SerializeToString())
    except BaseException as error:
        logging.exception("the rank failed")
        supervisor.send_bytes(RankStarted(failure=f"{type(error).__name__}: {error}").SerializeToString())
    finally:
        os._exit(1)  # An orderly exit would wait for gRPC's and the KV channels' threads.


def _serve(launch: RankLaunch, supervisor: Connection) -> None:
    # Imported here so that the watch on the supervisor has begun, and a broken install is reported.
    import torch

    from workers.engine.assembly import AssembledRank

    if launch.device != "cpu":
        torch.cuda.set_device(launch.device)
    rank = AssembledRank(launch)
    gc.freeze()  # A full collection over torch's objects would pause every stream.
    supervisor.send_bytes(RankStarted(address=rank.address, profile=rank.profile()).SerializeToString())
    rank.run()


def _exit_with(supervisor: Connection) -> None:
    with suppress(EOFError, OSError):
        supervisor.recv_bytes()
    os._exit(0)


if __name__ == "__main__":
    main()
