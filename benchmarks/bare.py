"""Baseline: a workload's calls through plain aiohttp, with no assertions or storage.

python -m benchmarks.bare URL CASES CONCURRENCY MODEL...

The MODEL `stream` calls the streaming application, and parses each event.
"""

import asyncio
import json
import sys

import aiohttp

from benchmarks.harness import build_question


async def read_stream(http: aiohttp.ClientSession, url: str, text: str) -> str:
    parts = []
    async with http.post(f"{url}/stream", json={"input": text}) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                parts.append(json.loads(line[6:])["choices"][0]["delta"]["content"])
    return "".join(parts)


async def main(url: str, case_count: int, concurrency: int, models: list[str]) -> None:
    numbers = iter(range(1, case_count + 1))
    semaphores = {model: asyncio.Semaphore(concurrency) for model in models}

    async def run_worker(http: aiohttp.ClientSession) -> None:
        for number in numbers:
            text = build_question(number)
            for model in models:
                if model == "stream":
                    assert await read_stream(http, url, text) == text
                    continue
                body = {"model": model, "messages": [{"role": "user", "content": text}]}
                async with (
                    semaphores[model],
                    http.post(f"{url}/v1/chat/completions", json=body) as response,
                ):
                    text = (await response.json())["choices"][0]["message"]["content"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*(run_worker(http) for _ in range(concurrency * len(models))))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
