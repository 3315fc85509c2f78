"""Runs an engine that was built with `--frame bgr:WxH --nms auto` on a video or a camera.

It prints what it finds in each frame.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import cv2

import trtgraft
from samples.common import Array, launch


def frames(source: str) -> Iterator[Array]:
    video = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not video.isOpened():
        raise OSError(f"OpenCV cannot open {source}")
    try:
        while (frame := video.read()[1]) is not None:
            yield frame[None]
    finally:
        video.release()


def watch(arguments: argparse.Namespace) -> None:
    with trtgraft.Session(arguments.engine, arguments.device) as session:
        names = dict(enumerate(session.job.names))
        for number, found in enumerate(session.stream(frames(arguments.video))):
            count = found["num_dets"].item()
            columns = (
                found[name][0, :count] for name in ("det_classes", "det_scores", "det_boxes")
            )
            for index, score, box in zip(*columns, strict=True):
                print(number, names.get(index, index), f"{score:.2f}", *(f"{x:.1f}" for x in box))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path, help="or what `patch` wrote, with --device cpu")
    parser.add_argument("video", help="a file, or a camera's number")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    launch(parser, watch)
