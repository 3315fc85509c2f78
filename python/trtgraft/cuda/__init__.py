"""Device memory, streams and contexts on CUDA's driver API. Importable with no driver."""

from trtgraft.cuda.array import DeviceArray
from trtgraft.cuda.context import Context, current_context
from trtgraft.cuda.driver import DeviceInfo, device_info, is_available, why_unavailable
from trtgraft.cuda.interop import borrow, context_of, is_device_array
from trtgraft.cuda.memory import DeviceMemory, PinnedMemory, pinned_empty
from trtgraft.cuda.streams import Event, Graph, Stream, stream_handle

__all__ = [
    "Context",
    "DeviceArray",
    "DeviceInfo",
    "DeviceMemory",
    "Event",
    "Graph",
    "PinnedMemory",
    "Stream",
    "borrow",
    "context_of",
    "current_context",
    "device_info",
    "is_available",
    "is_device_array",
    "pinned_empty",
    "stream_handle",
    "why_unavailable",
]
