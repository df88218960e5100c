"""The prefix cache beyond device memory: in host memory, and on disk.

Rank 0's engine decides, through `interface`. `saver` takes pages out and `loader` brings them back, always by
way of `host`, whose memory the worker's ranks share. Each rank's `copier` moves its own heads between there
and its device. Rank 0 alone moves whole pages between there and `files`, on the threads of `disk`, so a file
does not depend on TP. Those threads only post calls to the engine, whose thread owns all the state.
"""
