"""State tuples: named tuples of arrays that kernels pass to each other by reference.

numba passes a plain tuple value by value, which is about eight values for each array. With the simulator's state, that
would take most of the time of a compile, and much of the time of each call. A kernel can read the fields of a state
tuple, but it cannot create, unpack or iterate one.
"""

import hashlib
from typing import Any

from llvmlite import ir
from numba import typeof, types
from numba.extending import NativeValue, infer_getattr, models, register_model, typeof_impl, unbox

from sb3_nr._jit.numba_internals import AttributeTemplate, cgutils, lower_getattr_generic

_PINNED_BYTES = 16384  # the limit on the struct of a pinned state
_TUPLE_SUBCLASS_FLAG = 1 << 26  # Py_TPFLAGS_TUPLE_SUBCLASS
_state_classes: set[type] = set()


def state_tuple[Class: type](tuple_class: Class) -> Class:
    """Make kernels pass the instances of a class by reference.

    :param tuple_class: A `NamedTuple` of arrays and of other tuples.
    """
    typeof_impl.register(tuple_class, lambda state, _: _StateType(tuple_class, tuple(map(typeof, state))))
    _state_classes.add(tuple_class)
    return tuple_class


class _PinnedState(bytearray):
    """Memory for the struct of a state, which its first use fills. The last byte says whether that has happened."""

    def __init__(self, state: Any) -> None:
        super().__init__(_PINNED_BYTES + 1)
        self.state = state


def pin_state(argument: Any) -> Any:
    """Return what a kernel's entry point takes in place of a state tuple, without converting its arrays in each call.

    :param argument: An argument of a kernel. Anything but a state tuple is returned as it is.
    """
    return _PinnedState(argument) if type(argument) in _state_classes else argument


class _StateType(types.Type):
    def __init__(self, tuple_class: Any, field_types: tuple[Any, ...]) -> None:
        self.field_names = tuple_class._fields
        self.field_types = field_types
        # The name is part of each symbol that takes this type, so it is kept short.
        digest = hashlib.sha256(str((self.field_names, field_types)).encode()).hexdigest()
        super().__init__(f"{tuple_class.__name__}_{digest[:16]}")


@register_model(_StateType)
class _StateModel(models.DataModel):
    """A value is a pointer to the struct of the fields. In memory, such as within another state, it is that struct."""

    def __init__(self, manager: Any, state_type: _StateType) -> None:
        super().__init__(manager, state_type)
        self._struct_type = ir.LiteralStructType([manager[field].get_data_type() for field in state_type.field_types])

    def get_value_type(self) -> Any:
        return self._struct_type.as_pointer()

    def get_data_type(self) -> Any:
        return self._struct_type

    def as_data(self, builder: Any, value: Any) -> Any:
        return builder.load(value)

    def load_from_data_pointer(self, builder: Any, pointer: Any, align: int | None = None) -> Any:
        return pointer

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


@infer_getattr
class _StateFields(AttributeTemplate):
    key = _StateType

    def generic_resolve(self, state_type: _StateType, name: str) -> Any:  # type: ignore[override]
        return dict(zip(state_type.field_names, state_type.field_types, strict=True)).get(name)


@lower_getattr_generic(_StateType)
def _get_field(context: Any, builder: Any, state_type: _StateType, pointer: Any, name: str) -> Any:
    field_index = state_type.field_names.index(name)
    field_type = state_type.field_types[field_index]
    field_pointer = cgutils.gep_inbounds(builder, pointer, 0, field_index)
    if isinstance(field_type, types.Array):
        return _load_invariant(builder, field_pointer)
    return context.unpack_value(builder, field_type, field_pointer)


def _load_invariant(builder: Any, pointer: Any) -> Any:
    """Load a value scalar by scalar, and tell LLVM that no store changes it, so that loops need not load it again."""
    value_type = pointer.type.pointee
    if not isinstance(value_type, ir.Aggregate):
        value = builder.load(pointer)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value
    value = ir.Constant(value_type, ir.Undefined)
    for index in range(len(value_type.elements)):
        element = _load_invariant(builder, cgutils.gep_inbounds(builder, pointer, 0, index))
        value = builder.insert_value(value, element, index)
    return value


@unbox(_StateType)
def _unbox_state(state_type: _StateType, argument: Any, unboxer: Any) -> NativeValue:
    """Convert a tuple to a struct on the stack of the kernel's Python wrapper, or a pinned state to one in itself."""
    builder = unboxer.builder
    python_api = unboxer.pyapi
    struct_type = unboxer.context.get_data_type(state_type)
    assert unboxer.context.get_abi_sizeof(struct_type) <= _PINNED_BYTES

    def call_python(name: str, return_type: Any, python_object: Any) -> Any:
        function_type = ir.FunctionType(return_type, [python_api.pyobj])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [python_object])

    state = cgutils.alloca_once_value(builder, argument)
    struct = cgutils.alloca_once_value(builder, cgutils.alloca_once(builder, struct_type))
    needs_packing = cgutils.alloca_once_value(builder, cgutils.true_bit)
    type_flags = call_python("PyType_GetFlags", python_api.ulong, python_api.get_type(argument))
    with builder.if_then(cgutils.is_null(builder, builder.and_(type_flags, type_flags.type(_TUPLE_SUBCLASS_FLAG)))):
        memory = call_python("PyByteArray_AsString", python_api.cstring, argument)
        is_packed = builder.gep(memory, [cgutils.intp_t(_PINNED_BYTES)])
        builder.store(builder.bitcast(memory, struct_type.as_pointer()), struct)
        builder.store(cgutils.is_null(builder, builder.load(is_packed)), needs_packing)
        with builder.if_then(builder.load(needs_packing)):
            builder.store(cgutils.int8_t(1), is_packed)
            builder.store(python_api.object_getattr_string(argument, "state"), state)
            python_api.decref(builder.load(state))  # the pinned state keeps it alive

    is_error = cgutils.alloca_once_value(builder, cgutils.false_bit)
    with builder.if_then(builder.load(needs_packing)):
        builder.store(_pack_fields(state_type, builder.load(state), builder.load(struct), unboxer), is_error)
    return NativeValue(builder.load(struct), is_error=builder.load(is_error))


def _pack_fields(state_type: _StateType, state: Any, struct: Any, unboxer: Any) -> Any:
    """Write a tuple's fields to a struct, and return whether that failed. Without numba's runtime, none is owned."""
    builder = unboxer.builder
    is_error = cgutils.false_bit
    for field_index, field_type in enumerate(state_type.field_types):
        field_object = unboxer.pyapi.tuple_getitem(state, field_index)
        field_pointer = cgutils.gep_inbounds(builder, struct, 0, field_index)
        if isinstance(field_type, _StateType):
            is_error = builder.or_(is_error, _pack_fields(field_type, field_object, field_pointer, unboxer))
        else:
            field = unboxer.unbox(field_type, field_object)
            is_error = builder.or_(is_error, field.is_error)
            unboxer.context.pack_value(builder, field_type, field.value, field_pointer)
    return is_error
