"""The calls Embed and Rerank."""

import asyncio

from protos import inference_pb2 as pb
from router.api.grpc.messages import optional, refuse_unknown_fields
from router.inputs.request import PoolingRequest
from router.inputs.validation import MAX_INPUTS, check_count
from router.service import Service

ROWS_A_TURN = 64  # Other calls run between these runs of a long reply.


async def embed(
    service: Service, request: pb.EmbedRequest, deadline: float | None = None
) -> pb.EmbedResponse:
    check_count("inputs", len(request.inputs), MAX_INPUTS)
    refuse_unknown_fields(request, *request.inputs)
    vectors = await service.pool(
        PoolingRequest(
            inputs=[
                each.token_ids.ids if each.HasField("token_ids") else each.text for each in request.inputs
            ],
            dimensions=optional(request, "dimensions"),
            prompt_name=optional(request, "prompt_name"),
            add_special_tokens=optional(request, "add_special_tokens") is not False,
            cache_salt=request.cache_salt,
            **_shared_fields(request, deadline),
        )
    )
    response = pb.EmbedResponse(usage=vectors.usage, timings=vectors.timings, request_id=vectors.id)
    for count, row in enumerate(vectors.rows, 1):
        response.embeddings.add(values=row.tolist())
        if count % ROWS_A_TURN == 0:
            await asyncio.sleep(0)
    return response


async def rerank(
    service: Service, request: pb.RerankRequest, deadline: float | None = None
) -> pb.RerankResponse:
    check_count("documents", len(request.documents), MAX_INPUTS)
    refuse_unknown_fields(request)
    asked = PoolingRequest(
        inputs=list(request.documents),
        query=request.query,
        top_n=optional(request, "top_n"),
        max_tokens_per_doc=optional(request, "max_tokens_per_doc"),
        **_shared_fields(request, deadline),
    )
    vectors = await service.pool(asked)
    results = [pb.RerankResult(index=at, relevance_score=score) for at, score in vectors.ranking(asked.top_n)]
    return pb.RerankResponse(
        results=results, usage=vectors.usage, timings=vectors.timings, request_id=vectors.id
    )


def _shared_fields(request: pb.EmbedRequest | pb.RerankRequest, deadline: float | None) -> dict:
    return {
        "model": request.model,
        "truncate_prompt_tokens": optional(request, "truncate_prompt_tokens"),
        "background": request.background or request.priority > 0,
        "priority": request.priority,
        "deadline": deadline,
    }
