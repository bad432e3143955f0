"""The records of XLA's foreign function interface that the handler reads and writes."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int32, c_int64, c_size_t, c_void_p

API_MAJOR, API_MINOR = 0, 3
"""The version that these records are laid out for. XLA refuses one that it no longer supports."""
METADATA_EXTENSION = 1
UNKNOWN_ERROR = 2
_HEAD = (("struct_size", c_size_t), ("extension", c_void_p))


class Version(Structure):
    _fields_ = (*_HEAD, ("major", c_int32), ("minor", c_int32))


class Metadata(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("version", Version),
        ("traits", c_int32),
        ("state_type", c_int64),
    )


class MetadataExtension(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int32),
        ("next", c_void_p),
        ("metadata", POINTER(Metadata)),
    )


class Api(Structure):
    _fields_ = (
        *_HEAD,
        ("version", Version),
        ("internal", c_void_p),
        ("create_error", c_void_p),
        ("unused", c_void_p * 3),
        ("get_stream", c_void_p),
        ("also_unused", c_void_p * 12),
        ("get_device_ordinal", c_void_p),
    )


class ContextQuery(Structure):
    """The arguments of either getter. An ordinal fills only the answer's low half."""

    _fields_ = (*_HEAD, ("context", c_void_p), ("answer", c_size_t))


class ErrorArguments(Structure):
    _fields_ = (*_HEAD, ("message", c_void_p), ("code", c_int32))


class Buffer(Structure):
    _fields_ = (*_HEAD, ("dtype", c_int32), ("data", c_void_p))


class Buffers(Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("items", POINTER(POINTER(Buffer))),
    )


class Scalar(Structure):
    _fields_ = (("dtype", c_int32), ("value", POINTER(c_int64)))


class Attributes(Structure):
    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("items", POINTER(POINTER(Scalar))),
    )


class CallFrame(Structure):
    _fields_ = (
        *_HEAD,
        ("api", POINTER(Api)),
        ("context", c_void_p),
        ("stage", c_int32),
        ("operands", Buffers),
        ("results", Buffers),
        ("attributes", Attributes),
    )
