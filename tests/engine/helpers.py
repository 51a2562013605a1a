"""Building and running requests on an `Engine`."""

import asyncio

from minigpt.experiments.builders import build_compare_request


def create_request(engine, prompt="O ", presets=None, max_new_tokens=20, **options):
    info = engine.get_model_infos()[0]
    return build_compare_request(info, prompt, presets, max_new_tokens=max_new_tokens, **options)


async def run_request(engine, request, *options):
    async for _ in engine.stream_request(request, *options):
        pass
    return request


def run_concurrently(engine, requests):
    async def run_scenario():
        return await asyncio.gather(*(run_request(engine, request) for request in requests))

    return asyncio.run(run_scenario())


def get_texts(request):
    return [record["text"] for record in request.to_records()]
