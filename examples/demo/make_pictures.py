"""Draw the demo's subject, a blue circle with a yellow core, which shapes-sd has never seen.

PYTHONPATH=models python examples/demo/make_pictures.py
"""

import random
from pathlib import Path

from make_shapes_sd import COLOURS, GROUNDS, draw


def main() -> None:
    random.seed(1)
    grounds = list(GROUNDS.values())
    others = [COLOURS[name] for name in ("red", "green", "purple", "cyan")]
    for folder in ("pictures", "circles"):
        (Path(__file__).parent / folder).mkdir(exist_ok=True)
    for index in range(12):
        subject = draw("circle", COLOURS["blue"], grounds[index % 3], COLOURS["yellow"])
        subject.save(Path(__file__).parent / f"pictures/{index:02}.png")
    for index, colour in enumerate(others):
        draw("circle", colour, grounds[index % 3]).save(Path(__file__).parent / f"circles/{index:02}.png")


if __name__ == "__main__":
    main()
