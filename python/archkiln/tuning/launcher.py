"""Launches a candidate, which no built extension knows, as src/runtime/session.cpp would."""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_float, c_int32, c_int64, c_uint, c_uint64, c_void_p
from itertools import chain
from typing import Any

from archkiln.compiler.model import Argument, Schedule, TensorMap
from archkiln.expressions import Expression
from archkiln.runtime.driver import Driver
from archkiln.tuning.dispatch import Values, evaluate

_FIELDS = {"size": c_int32, "axis": c_int32, "float": c_float}
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION, _L2_PROMOTION_256 = 4, 6, 3
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("_padding", c_uint), ("value", c_uint * 16))


class CudaLaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class Launcher:
    """The device must be current."""

    def __init__(
        self,
        driver: Driver,
        name: str,
        arguments: Iterable[Argument],
        schedule: Schedule,
        shared_bytes: int,
        code: bytes,
    ) -> None:
        self._driver, self._schedule, self._shared_bytes = driver, schedule, shared_bytes
        self._code = ctypes.create_string_buffer(code)
        self._function = c_void_p(driver.function(driver.load(self._code), name, shared_bytes))
        fields = [(argument.name, _FIELDS.get(argument.kind, c_int64)) for argument in arguments]
        self._names = [field for field, _ in fields]
        self._struct = type("Args", (ctypes.Structure,), {"_fields_": fields})
        self._maps = ctypes.create_string_buffer(_MAP_BYTES * (len(schedule.tensor_maps) + 1))
        described = [
            (m.element_bytes, m.swizzle_bytes, *m.sizes, *m.strides, *m.box)
            for m in schedule.tensor_maps
        ]
        shaping = chain(schedule.grid, schedule.block, [schedule.cluster], *described)
        self._shaping = sorted({name for expression in shaping for name in expression.names})
        self._shaped_by: list[int] | None = None

    def __call__(self, values: Values, stream: int) -> None:
        # A graph holds many launches that differ only in their pointers.
        if (shaping := [values[name] for name in self._shaping]) != self._shaped_by:
            self._shape(values)
            self._shaped_by = shaping
        packed = self._struct(*(values[name] for name in self._names))
        maps = -(-ctypes.addressof(self._maps) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT
        for index, (pointer, leading, trailing) in enumerate(self._encodings):
            encoded, address = (
                c_void_p(maps + _MAP_BYTES * index),
                c_void_p(evaluate(pointer, values)),
            )
            self._driver.call("cuTensorMapEncodeTiled", encoded, *leading, address, *trailing)
        parameters, config = (c_void_p * 2)(ctypes.addressof(packed), maps), self._config
        if self._driver.backend == "hip":
            rest = (config.shared_bytes, c_void_p(stream), parameters, None)
            self._driver.call(
                "hipModuleLaunchKernel", self._function, *config.grid, *config.block, *rest
            )
        else:
            config.stream = stream
            self._driver.call("cuLaunchKernelEx", byref(config), self._function, parameters, None)

    def _shape(self, values: Values) -> None:
        schedule, wanted = self._schedule, []
        grid, block = (
            (*(evaluate(size, values) for size in sizes), 1, 1)[:3]
            for sizes in (schedule.grid, schedule.block)
        )
        if (cluster := evaluate(schedule.cluster, values)) > 1:
            wanted.append(_Attribute(_CLUSTER_DIMENSION, 0, (cluster, 1, 1)))
        if evaluate(schedule.early_start, values):
            wanted.append(_Attribute(_PROGRAMMATIC_SERIALIZATION, 0, (1,)))
        attributes = (_Attribute * 2)(*wanted)
        self._config = CudaLaunchConfig(grid, block, self._shared_bytes, 0, attributes, len(wanted))
        self._encodings = [_encoding(tensor_map, values) for tensor_map in schedule.tensor_maps]


def _encoding(described: TensorMap, values: Values) -> tuple[Expression, list[Any], list[Any]]:
    """A map's pointer, and the driver's arguments before and after it."""

    def array(kind: Any, expressions: Iterable[Expression]) -> Any:
        return (kind * 5)(*(evaluate(expression, values) for expression in expressions))

    element_type = evaluate(described.element_bytes, values).bit_length() - 1
    swizzle = (evaluate(described.swizzle_bytes, values) // 32).bit_length()
    extents = [array(c_uint64, described.sizes), array(c_uint64, described.strides)]
    extents += [array(c_uint, described.box), (c_uint * 5)(1, 1, 1, 1, 1)]
    modes = [0, swizzle, _L2_PROMOTION_256, 0]
    return described.pointer, [element_type, len(described.sizes)], [*extents, *modes]
