"""Write the example data of the image and speech recipes. The sound is one tone for each word, not speech.

python examples/make_recipe_media.py recipes/data
"""

import csv
import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageDraw

COLOURS = ["red", "green", "yellow"]
COUNTS = {1: "There is 1 buoy.", 2: "There are 2 buoys.", 3: "There are 3 buoys."}
SENTENCES = [
    ("The ferry leaves at 9.", "Le ferry part à 9 heures."),
    ("The tide is high.", "La marée est haute."),
    ("The wind is strong.", "Le vent est fort."),
    ("The harbour is closed.", "Le port est fermé."),
    ("We need 2 seats.", "Il nous faut 2 places."),
    ("The sea is calm.", "La mer est calme."),
]
RATE = 8000


def write_pictures(folder: Path) -> None:
    rows = []
    for colour, count in product(COLOURS, COUNTS):
        picture = Image.new("RGB", (96, 64), "lightblue")
        pen = ImageDraw.Draw(picture)
        pen.rectangle((0, 40, 96, 64), "navy")
        for left in range(10, 10 + 28 * count, 28):
            pen.polygon([(left, 46), (left + 18, 46), (left + 9, 22)], colour)
        name = f"media/{colour}-{count}.png"
        picture.quantize(4).save(folder / name, optimize=True)
        turns = ["<image>How many buoys are there?", COUNTS[count], "In which colour?", f"{colour.capitalize()}."]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        rows.append(json.dumps({"messages": messages, "images": [name]}) + "\n")
    (folder / "buoys.jsonl").write_text("".join(rows), "utf-8")


def write_sounds(folder: Path) -> None:
    words = sorted({word for text, _ in SENTENCES for word in text.split()})
    time = np.arange(RATE // 8) / RATE
    with (folder / "speech.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["audio", "text", "translation"])
        for number, (text, translation) in enumerate(SENTENCES):
            pitches = [220 * 2 ** (words.index(word) / 12) for word in text.split()]
            tones = [0.4 * np.hanning(len(time)) * np.sin(2 * np.pi * pitch * time) for pitch in pitches]
            soundfile.write(folder / (name := f"media/clip-{number}.mp3"), np.concatenate(tones), RATE)
            table.writerow([name, text, translation])


if __name__ == "__main__":
    target = Path(sys.argv[1])
    (target / "media").mkdir(parents=True, exist_ok=True)
    write_pictures(target)
    write_sounds(target)
