"""Retakes docs/console.png, with the default model under a load: `python -m tests.console.screenshot`."""

import asyncio
import io
import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.server import REPOSITORY, TIMEOUT, Server

PICTURE = REPOSITORY / "docs/console.png"
LARGEST = 200_000  # bytes
QUESTION = "Describe a lighthouse at night, in three sentences."
TOPICS = ("a lighthouse", "the tides", "bread", "a compiler", "glaciers", "chess", "the violin", "honey bees")
# The clients at work in each stretch of five seconds. The batch holds 32, so a queue forms at the peak.
CLIENTS = (2, 4, 8, 16, 28, 40, 44, 30, 18, 12, 12, 12)
STRETCH = 5


async def traffic(url, finished):
    started, choices = time.monotonic(), random.Random(0)

    async def ask(client, number):
        while not finished():
            if number >= CLIENTS[min(int((time.monotonic() - started) / STRETCH), len(CLIENTS) - 1)]:
                await asyncio.sleep(0.2)
                continue
            message = {"role": "user", "content": f"Write a story about {choices.choice(TOPICS)}."}
            request = {"messages": [message], "max_tokens": choices.randint(24, 96)}
            (await client.post("/v1/chat/completions", json=request)).raise_for_status()

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        await asyncio.gather(*(ask(client, number) for number in range(max(CLIENTS))))


def photograph(page):
    page.get_by_label("Temperature").fill("0")
    page.wait_for_timeout(1000 * STRETCH * (len(CLIENTS) - 1))
    page.get_by_label("Prompt", exact=True).fill(QUESTION)
    page.keyboard.press("Enter")
    expect(page.locator("#transcript")).to_have_attribute("aria-busy", "false", timeout=1000 * TIMEOUT)
    expect(page.locator("#transcript .notice")).to_have_count(0)
    page.get_by_label("Prompt", exact=True).blur()
    return page.screenshot()


def main():
    with tempfile.TemporaryDirectory() as home, chromium() as browser, ThreadPoolExecutor() as pool:
        shutil.copytree(REPOSITORY / "model_store", Path(home, "model_store"))
        with Server(Path(home), settings={"model_store": "model_store"}) as server:
            page = browser.new_page(viewport={"width": 1280, "height": 760}, device_scale_factor=1.5)
            page.goto(f"{server.ready().url}/console")
            finished = False
            load = pool.submit(asyncio.run, traffic(server.url, lambda: finished))
            try:
                picture = photograph(page)
            finally:
                finished = True
            load.result()
            assert home not in page.inner_text("body")
    Image.open(io.BytesIO(picture)).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
    assert PICTURE.stat().st_size < LARGEST
    print(PICTURE)


if __name__ == "__main__":
    main()
