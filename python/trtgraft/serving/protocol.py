"""Inference requests and responses of KServe V2, with Triton's binary tensor extension."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtgraft.runtime import TensorSpec
from trtgraft.serving import pictures
from trtgraft.serving.metadata import VERSION, datatype
from trtgraft.serving.refusal import RequestError, quoted
from trtgraft.serving.response import Response
from trtgraft.serving.tensors import Input, Tensors

# Ignoring one of these would answer a different question from the one asked.
_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region")


@dataclass(slots=True)
class Request:
    feeds: Tensors
    outputs: dict[str, bool]
    """Whether each wanted output is sent as binary, in the order wanted."""
    id: str | None = None
    files: dict[TensorSpec, list[memoryview]] = field(default_factory=dict)
    """Pictures that have yet to become feeds."""

    def decode_pictures(self) -> None:
        for spec, files in self.files.items():
            self.feeds[spec.name] = pictures.decode_frames(spec, files)


class Codec:
    """Reads the requests of one model and writes its responses."""

    def __init__(
        self, name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> None:
        self._name = name
        self._inputs = {spec.name: Input(spec) for spec in inputs}
        self._frames = {spec.name: spec for spec in inputs if spec.frame}
        self._outputs = {spec.name: datatype(spec) for spec in outputs}

    def decode(self, body: memoryview, header_length: int | None) -> Request:
        """Binary inputs become views of ``body``. ``header_length`` is the JSON's length."""
        if (
            not header_length
            and pictures.is_picture(body)
            and (self._frames or header_length is None)
        ):
            return self._decode_picture(body)
        if header_length == 0:
            return self._decode_raw(body)
        if header_length is None:
            header_length = len(body)
        elif header_length > len(body):
            raise RequestError(
                f"Inference-Header-Content-Length is {header_length}, "
                f"but the body has {len(body)} bytes"
            )
        try:
            header = _parse_json(str(body[:header_length], "utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the request is not valid JSON: {error}") from None
        if not isinstance(header, dict):
            raise RequestError("the request must be a JSON object")
        identifier = header.get("id")
        if identifier is not None and not isinstance(identifier, str):
            raise RequestError(f"'id' must be a string, not {quoted(identifier)}")
        request = Request({}, {}, identifier)
        self._decode_inputs(header, body[header_length:], request)
        request.outputs = self._decode_outputs(header)
        return request

    def _decode_picture(self, body: memoryview) -> Request:
        if len(self._inputs) != 1 or not self._frames:
            raise RequestError(
                "a picture as the body needs a model with one input, built with --frame"
            )
        (spec,) = self._frames.values()
        return Request({}, dict.fromkeys(self._outputs, False), files={spec: [body]})

    def _decode_raw(self, body: memoryview) -> Request:
        if len(self._inputs) != 1:
            raise RequestError(f"raw data fills one input; the model has {list(self._inputs)}")
        (only,) = self._inputs.values()
        array = only.from_binary(body, only.deduce_shape(len(body)))
        return Request({only.name: array}, dict.fromkeys(self._outputs, True))

    def _decode_inputs(self, header: dict[str, Any], binary: memoryview, request: Request) -> None:
        entries = _entries(header, "input", self._inputs)
        for name, entry in entries.items():
            tensor, frame = self._inputs[name], self._frames.get(name)
            are_files = frame is not None and entry.get("datatype") == "BYTES"
            if not are_files:
                tensor.check_datatype(entry.get("datatype"))
                shape = tensor.check_shape(entry.get("shape"))
            size = _parameters(entry, f"input {name!r}").get("binary_data_size")
            if size is None and are_files:
                raise tensor.error("takes BYTES only as binary data")
            if size is None:
                request.feeds[name] = tensor.from_json(entry.get("data"), shape)
                continue
            if entry.get("data") is not None:
                raise tensor.error("has both 'data' and 'binary_data_size'")
            if type(size) is not int or not 0 <= size <= len(binary):
                raise tensor.error(
                    f"has binary_data_size {quoted(size)}, and {len(binary)} bytes are left for it"
                )
            if frame and are_files:
                request.files[frame] = pictures.files_in_tensor(
                    frame, entry.get("shape"), binary[:size]
                )
            else:
                request.feeds[name] = tensor.from_binary(binary[:size], shape)
            binary = binary[size:]
        if len(entries) != len(self._inputs):
            missing = ", ".join(repr(name) for name in self._inputs if name not in entries)
            raise RequestError(f"the request lacks input {missing}")
        if len(binary):
            raise RequestError(f"{len(binary)} bytes follow the data of inputs {list(entries)}")

    def _decode_outputs(self, header: dict[str, Any]) -> dict[str, bool]:
        default = _flag(_parameters(header, "the request"), "binary_data_output", False)
        wanted = {
            name: _flag(_parameters(entry, f"output {name!r}"), "binary_data", default)
            for name, entry in _entries(header, "output", self._outputs).items()
        }
        return wanted or dict.fromkeys(self._outputs, default)

    def encode(self, request: Request, results: Tensors) -> Response:
        """The response holds views of ``results``."""
        fields = {"model_name": self._name, "model_version": VERSION}
        if request.id is not None:
            fields["id"] = request.id
        response = Response(fields, [], [])
        for name, as_binary in request.outputs.items():
            array = results[name]
            entry: dict[str, Any] = {"name": name, "datatype": self._outputs[name]}
            entry["shape"] = array.shape
            if as_binary:
                entry["parameters"] = {"binary_data_size": array.nbytes}
                response.binary.append(array.ravel().view(np.uint8).data)
            response.outputs.append((entry, None if as_binary else array.ravel()))
        return response


# The parser is C, and lets other threads have the GIL only while it calls Python code.
_parse_json = json.JSONDecoder(
    parse_float=lambda text: float(text), parse_int=lambda text: int(text)
).decode


def _entries(header: dict[str, Any], kind: str, known: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The request's inputs or outputs, by name."""
    listed = header.get(f"{kind}s")
    if listed is None:
        return {}
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise RequestError(f"'{kind}s' must be a list of objects")
    entries = {}
    for entry in listed:
        name = entry.get("name")
        if not isinstance(name, str) or name not in known:
            raise RequestError(f"unknown {kind} {quoted(name)}; the model has {list(known)}")
        if name in entries:
            raise RequestError(f"{kind} {name!r} is given twice")
        entries[name] = entry
    return entries


def _parameters(entry: dict[str, Any], owner: str) -> dict[str, Any]:
    parameters = entry.get("parameters")
    if parameters is None:
        return {}
    if not isinstance(parameters, dict):
        raise RequestError(f"the 'parameters' of {owner} must be an object")
    for name in _UNSUPPORTED_PARAMETERS:
        if parameters.get(name):
            raise RequestError(f"{owner} asks for {name!r}, which this server does not offer")
    return parameters


def _flag(parameters: dict[str, Any], name: str, default: bool) -> bool:
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise RequestError(f"{name!r} must be true or false, not {quoted(value)}")
    return value
