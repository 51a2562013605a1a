"""`make animation`: record the README's GIF, in which a slider changes the completion."""

import io

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.support.processes import ROOT, launch_chromium, start_server
from tests.ui.browser.playground_page import PlaygroundPage

TEMPERATURES = [0.8, 0.5, 0.25, 0.05, 0.5, 1.0, 1.4, 1.95]


def main():
    frames = []
    with start_server() as server, sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page(viewport={"width": 1366, "height": 768})
        ui = PlaygroundPage(page, server.url, {"top_k": 0})
        for temperature in TEMPERATURES:
            ui.drag_slider("temperature", temperature / 2)
            page.mouse.up()
            page.wait_for_timeout(500)
            ui.wait_until_idle()
            frames.append(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
    # One palette for all the frames, so that each stores only what has changed.
    palette = frames[-1].quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(
        ROOT / "assets/playground.gif", save_all=True, append_images=rest, duration=1400, loop=0
    )


if __name__ == "__main__":
    main()
