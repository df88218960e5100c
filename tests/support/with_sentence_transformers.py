"""Prints what sentence-transformers makes of the inputs. It runs in an environment of its own."""

import json
import sys

from sentence_transformers import CrossEncoder, SentenceTransformer

answers = []
for job in json.load(sys.stdin):
    if "query" in job:
        model = CrossEncoder(job["model"], device="cpu")
        found = model.predict([(job["query"], text) for text in job["texts"]])
    else:
        model = SentenceTransformer(job["model"], device="cpu")
        found = model.encode(job["texts"])
    if "saved_as" in job:
        model.save(job["saved_as"])
    answers.append(found.tolist())
print(json.dumps(answers))
