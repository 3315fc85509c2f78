"""A detector in Ultralytics' form with known answers: it finds red and blue cells of a grid."""

import numpy as np
import onnx

NAMES = ['<b>"red"</b>\n', "bleu pâle"]
FRAME = "bgr:256x128"
# In a frame of that size, which is shrunk to a quarter.
RED_BOX, BLUE_BOX = [64, 0, 128, 64], [192, 64, 256, 128]


def finder(masks=False):
    extra = ", ones" * masks
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        finder (float[1, 3, 64, 64] images)
            => (float[1, {6 + masks}, 16] output0{", float[1, 1, 16, 16] output1" * masks})
        <float[2, 3, 1, 1] colours = {{1, -1, 0, 0, -1, 1}}, int64[3] rows = {{1, 2, 16}},
         float[1, 3, 1, 1] either = {{1, -2, 1}}, float[1] half = {{-0.5}}> {{
            excess = Conv(images, colours)
            cells = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(excess)
            scores = Reshape(cells, rows)
            output0 = Concat<axis = 1>(boxes, scores{extra})
            coloured = Conv(images, either, half)
            output1 = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(coloured)
        }}""")
    y, x = np.indices((4, 4), np.float32).reshape(2, 16) * 16 + 8
    constants = {"boxes": np.stack([x, y, 16 + 0 * x, 16 + 0 * x])[None]}
    constants |= {"ones": np.ones((1, 1, 16), np.float32)} if masks else {}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    metadata = {"author": "Ultralytics", "names": str(dict(enumerate(NAMES))), "imgsz": "[64, 64]"}
    onnx.helper.set_model_props(model, metadata | {"task": "segment" if masks else "detect"})
    return model


def scene(red=True, blue=True):
    """RGB. The red cell is full, and the blue one but for its last quarter."""
    pixels = np.zeros((128, 256, 3), np.uint8)
    pixels[:64, 64:128, 0] = 255 * red
    pixels[64:112, 192:, 2] = 255 * blue
    return pixels
