"""Run a model from PyCUDA: its context, its stream and its arrays, with no copy in between.

python samples/pycuda_inference.py MODEL_OR_ENGINE
"""

import argparse

import pycuda.autoinit  # Makes a context current, which the session then uses.
import pycuda.driver
from pycuda import gpuarray

import trtgraft
from trtgraft.runtime import random_inputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a model on random PyCUDA arrays.")
    parser.add_argument("model", help="an ONNX file with fixed shapes, or any engine")
    model = parser.parse_args().model

    stream = pycuda.driver.Stream()
    with trtgraft.Session(model) as session:
        feeds = {
            name: gpuarray.to_gpu_async(values, stream=stream)
            for name, values in random_inputs(session.inputs).items()
        }
        # Returns as soon as the work is queued on the stream.
        outputs = session.run(feeds, stream=stream)

        for name, output in outputs.items():
            # `base` keeps the memory alive for as long as PyCUDA's view of it.
            view = gpuarray.GPUArray(
                output.shape, output.dtype, gpudata=output.pointer, base=output
            )
            values = view.get_async(stream)
            stream.synchronize()
            print(f"{name}: {values.dtype} {values.shape}, mean {values.mean():.4f}")


if __name__ == "__main__":
    main()
