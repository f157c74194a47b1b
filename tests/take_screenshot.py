"""Takes docs/screenshot.png: a real run and a real comparison, on two CPU workers of one thread.

Stock ComfyUI gets one thread too, so that a core stands for a card. Run it on a quiet machine.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

SIZE = {"width": 1060, "height": 700}
TABS_HEIGHT = 38
# On the CPU, stock ComfyUI would take a slower attention than on a card, and flatter the gain.
FLAGS = ("--cpu", "--use-pytorch-cross-attention")
# The nodes that stand in for the prompts and the latent lie out of sight, behind the panel.
_ARRANGE = """() => {
  const places = {
    UNETLoader: [400, 125, 290],
    DistriAutoParallel: [470, 280, 370],
    KSampler: [690, 440, 260],
    SaveLatent: [1200, 440, 260],
  };
  for (const node of app.graph.nodes) {
    const [x, y, width] = places[node.type] ?? [-100, 520, 260];
    node.pos = [x, y];
    node.setSize([width, node.computeSize()[1]]);
    if (node.type.startsWith("Distri")) node.setColorOption(LGraphCanvas.node_colors.green);
  }
  Object.assign(app.canvas.ds, { scale: 1.08, offset: [-20, 0] });
  app.canvas.setDirty(true, true);
}"""


def take(server, browser, path):
    from support.browser import Frontend
    from support.comparing import outcome
    from support.workflows import STOCK, auto, workflow_of

    front = Frontend(browser, server, pack="Distri", scale=1.5, **{"Comfy.EnableTooltips": False})
    front.reset()
    front.page.set_viewport_size(SIZE)
    sampler = (("steps", 20), ("cfg", 1.0))
    workflow = workflow_of("flux-small", shape=(1, 16, 96, 96), sampler=sampler)
    server.sample(workflow.but(sampler=(("steps", 1), ("cfg", 1.0))), STOCK, auto())  # It loads.
    if server.status()["run"]["working_cards"] != 2:
        raise SystemExit("Auto has taken one worker, as the cores are busy. Try again later.")
    front.open_graph(server.graph(workflow, [STOCK, auto()], reports=False))
    front.show_panel()
    server.wait(front.run())
    front.button("Compare with one card").click()
    front.part("result").wait_for(timeout=600_000)
    print(outcome(server)["report"])
    front.page.evaluate(_ARRANGE)
    front.page.mouse.move(SIZE["width"] - 50, SIZE["height"] / 3)
    front.page.wait_for_timeout(5000)  # ComfyUI's notice of the finished job goes away.
    below_tabs = SIZE | {"x": 0, "y": TABS_HEIGHT, "height": SIZE["height"] - TABS_HEIGHT}
    front.page.screenshot(path=path, clip=below_tabs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=environment.ROOT / "docs/screenshot.png")
    path = parser.parse_args().output
    environment.enter()
    from support.browser import chromium
    from support.server import Server

    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base:
        server = Server(Path(base), FLAGS, environment=one_thread, pack_name="Distri")
        with server, chromium() as browser:
            take(server, browser, path)


if __name__ == "__main__":
    main()
