"""Clang offload bundles, which hold a code object for each AMD target.

They ship in the compressed format, version 2: siblings' code is nearly the same, and zstd finds
that where a zip file cannot. ROCm releases disagree about it, so a driver gets the plain bundle.
"""

import struct
import sys
from collections.abc import Mapping
from hashlib import md5

from archkiln.errors import ImageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_ENTRY = struct.Struct("<QQQ")  # offset, size, the name's size
_ALIGNMENT = 4096
_HOST = "host-x86_64-unknown-linux-gnu-"
_DEVICE = "hipv4-amdgcn-amd-amdhsa--"

_COMPRESSED_MAGIC = b"CCOB\2\0\1\0"  # with the version, and zstd as the method
_COMPRESSED_HEADER = struct.Struct("<8sII8s")  # then the file's size, the plain size and a hash
_MOST_PLAIN_BYTES = 2**29


def write_bundle(code_objects: Mapping[str, bytes]) -> bytes:
    named = {_HOST: b"", **{_DEVICE + arch: code for arch, code in code_objects.items()}}
    header = _MAGIC + struct.pack("<Q", len(named))
    body = bytearray(len(header) + sum(_ENTRY.size + len(name) for name in named))
    for name, code in named.items():
        body += bytes(-len(body) % _ALIGNMENT)
        header += _ENTRY.pack(len(body), len(code), len(name)) + name.encode()
        body += code
    body[: len(header)] = header
    return bytes(body)


def bundle_entries(bundle: bytes | memoryview) -> dict[str, slice]:
    """Where each architecture's code object lies. Only the bundle's header is read."""
    if bytes(bundle[: len(_MAGIC)]) != _MAGIC:
        raise ImageError("not a clang offload bundle")
    (count,) = struct.unpack_from("<Q", bundle, len(_MAGIC))
    position = len(_MAGIC) + 8
    entries = {}
    for _ in range(count):
        offset, size, name_size = _ENTRY.unpack_from(bundle, position)
        position += _ENTRY.size + name_size
        name = bytes(bundle[position - name_size : position]).decode()
        if not name.startswith("host"):
            entries[name.partition("--")[2]] = slice(offset, offset + size)
    return entries


def compress_bundle(bundle: bytes) -> bytes:
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {
        parameter.compression_level: 19,
        parameter.enable_long_distance_matching: 1,
    }
    data = zstd.compress(bundle, options=options)
    digest = md5(bundle, usedforsecurity=False).digest()[:8]
    size = _COMPRESSED_HEADER.size + len(data)
    return _COMPRESSED_HEADER.pack(_COMPRESSED_MAGIC, size, len(bundle), digest) + data


def decompress_bundle(file: bytes) -> bytes:
    if not file.startswith(_COMPRESSED_MAGIC):
        raise ImageError("not a compressed clang offload bundle")
    try:
        size = min(_COMPRESSED_HEADER.unpack_from(file)[2], _MOST_PLAIN_BYTES)
        stream = zstd.ZstdDecompressor()
        plain: bytes = stream.decompress(file[_COMPRESSED_HEADER.size :], size + 1)
    except (zstd.ZstdError, struct.error) as error:
        raise ImageError(f"the offload bundle is damaged: {error}") from None
    if len(plain) != size or not stream.eof:
        raise ImageError(f"the offload bundle is damaged: it does not unpack to {size} bytes")
    return plain
