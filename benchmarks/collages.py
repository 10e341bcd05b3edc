"""Pictures to calibrate and evaluate on: cut-out photographs, pasted on photographs of nature.

They come from Debian's `tuxpaint-stamps-default` (the Tux Paint project) and `mate-backgrounds`
(the MATE desktop).
"""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

STAMPS, BACKGROUNDS = Path("/usr/share/tuxpaint/stamps"), Path("/usr/share/backgrounds/mate/nature")
SUBJECTS = "animals", "clothes", "food", "hobbies", "household", "plants", "sports", "vehicles"
SIZE = 224
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def collages(seen: int = 128, unseen: int = 256, seed: int = 0) -> list[Tensor]:
    """For calibration and for evaluation. The two share no stamp."""
    if not (STAMPS.is_dir() and BACKGROUNDS.is_dir()):
        raise SystemExit("run: apt-get install tuxpaint-stamps-default mate-backgrounds")
    paths = (path for subject in SUBJECTS for path in sorted((STAMPS / subject).rglob("*.png")))
    stamps = [p for p in paths if "cartoon" not in p.parts and "mirror" not in p.name]
    backgrounds = [Image.open(path).reduce(2) for path in sorted(BACKGROUNDS.glob("*.jpg"))]
    rng = random.Random(seed)
    rng.shuffle(stamps)
    return [
        torch.stack(
            [_collage(own[i % len(own)], rng.choice(backgrounds), rng) for i in range(count)]
        )
        for own, count in ((stamps[::2], seen), (stamps[1::2], unseen))
    ]


def as_input(picture: Image.Image) -> Tensor:
    pixels = torch.tensor(np.array(picture.convert("RGB")))
    return (pixels.permute(2, 0, 1) / 255 - MEAN) / DEVIATION


def random_square(picture: Image.Image, rng: random.Random) -> Image.Image:
    side = int(min(picture.size) * rng.uniform(0.4, 1))
    left, top = (rng.randint(0, size - side) for size in picture.size)
    box = left, top, left + side, top + side
    return picture.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box)


def _collage(path: Path, background: Image.Image, rng: random.Random) -> Tensor:
    picture, stamp = random_square(background, rng), Image.open(path).convert("RGBA")
    zoom = SIZE * rng.uniform(0.65, 0.98) / max(stamp.size)
    stamp = stamp.resize([max(int(size * zoom), 1) for size in stamp.size])
    picture.paste(stamp, [rng.randint(0, SIZE - size) for size in stamp.size], stamp)
    return as_input(picture)
