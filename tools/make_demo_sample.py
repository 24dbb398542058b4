"""Write the sample of Fashion-MNIST that `minifw demo` uses: the first images of each part.

Usage: python tools/make_demo_sample.py /usr/share/datasets/fashion-mnist
That folder comes from Debian's package dataset-fashion-mnist.
"""

import gzip
import struct
import sys
from pathlib import Path

from minifw.io.idx import read_images

SAMPLE = Path(__file__).resolve().parents[1] / "minifw/cli/fashion_mnist"
COUNTS = {"train": 2500, "t10k": 750}  # together under 1.5 MB

if __name__ == "__main__":
    for split, count in COUNTS.items():
        for kind, whole in read_images(Path(sys.argv[1]), split)._asdict().items():
            array = whole[:count]
            content = struct.pack(f">2x2B{array.ndim}I", 0x08, array.ndim, *array.shape) + array.tobytes()
            (SAMPLE / f"{split}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(content, mtime=0))
