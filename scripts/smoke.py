"""Touches every dependency once, with nothing else installed. scripts/check-bounds runs it."""

import json
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import onnx
from PIL import Image

from trtgraft.cli import main

CLASSIFIER = """<ir_version: 8, opset_import: ["" : 17]>
colours (float[1, 3, 16, 16] image) => (float[1, 3] scores) {
    means = GlobalAveragePool(image)
    scores = Flatten(means)
}"""


def trtgraft(line):
    try:
        main(line.split())
    except SystemExit as stop:
        assert not stop.code, line


def ask(url, body=None):
    for _ in range(600):
        try:
            return urllib.request.urlopen(url, body).read()
        except urllib.error.HTTPError as error:
            if error.code != 503:
                raise
            time.sleep(0.1)
    raise TimeoutError(url)


onnx.save(onnx.parser.parse_model(CLASSIFIER), "colours.onnx")
Path("photos").mkdir(exist_ok=True)
Image.new("RGB", (32, 24), "blue").save("photos/blue.png")

for line in ("--help", "build --help", "serve --help", "doctor", "demo"):
    trtgraft(line)
trtgraft("compare colours.onnx --device cpu --inputs photos --report report.html")
trtgraft("run colours.onnx --device cpu --inputs photos -o found --draw")
assert json.loads(Path("found/results.jsonl").read_text())["top"][0]["class"] == 2

serve = ["-m", "trtgraft", "serve", "colours.onnx", "--device=cpu", "--port=0"]
with subprocess.Popen([sys.executable, *serve], stdout=subprocess.PIPE, text=True) as server:
    try:
        url = server.stdout.readline().strip()
        image = {"name": "image", "datatype": "FP32", "shape": [1, 3, 16, 16], "data": [1] * 768}
        answer = ask(f"{url}/v2/models/colours/infer", json.dumps({"inputs": [image]}).encode())
        assert json.loads(answer)["outputs"][0]["data"] == [1, 1, 1]
        assert b"trtgraft_requests_total" in ask(f"{url}/metrics")
    finally:
        server.terminate()
