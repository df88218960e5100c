"""sentence-transformers' side of `baton bench embeddings`. It runs in the peer's environment, without Baton.

Each line of its input is a job, and each line of its output is the seconds that one took.
"""

import json
import sys
import time

import numpy as np
from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    model = SentenceTransformer(sys.argv[1])
    for line in sys.stdin:
        job, began = json.loads(line), time.perf_counter()
        vectors = (
            [model.encode(text) for text in job["texts"]] if job["singly"] else model.encode(job["texts"])
        )
        seconds = time.perf_counter() - began
        np.save(job["out"], np.asarray(vectors))
        print(seconds, flush=True)
