"""All uses of numba's private API. `tests/jit/test_numba_internals.py` says which of them a numba upgrade has broken.

1. Kernels run without numba's runtime. Its reference counts on the arrays of a state tuple make the simulator about
   four times slower.
2. A kernel that another kernel calls is only linked into its caller. numba would optimise and assemble it once for each
   level of callers, which makes a first compile about 2.5 times longer.
3. The cache key covers all that a kernel contains. numba checks only the kernel's own file, so an edit to a constant or
   a kernel in another file would leave stale machine code. A damaged cache file counts as a miss.
4. A compiled overload can be called without numba's type dispatch, which takes as long as simulating a slot.
5. In the simulator and its schedulers, only a constant index may be negative. numba's wraparound of every index takes
   up to a third of the instructions, and keeps loops from being vectorised.
"""

import gc
import hashlib
import logging
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from numba import types
from numba.core import cgutils as cgutils  # helpers that generate LLVM IR, for `matmul`
from numba.core import ir
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.errors import ConstantInferenceError
from numba.core.imputils import lower_getattr_generic as lower_getattr_generic  # for `state_tuple`
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import NativeLowering
from numba.core.typing.templates import AttributeTemplate as AttributeTemplate

from sb3_nr._jit.dependencies import find_dependencies

NO_RUNTIME_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}
_PACKAGES_WITHOUT_WRAPAROUND = ("sb3_nr.mac.", "sb3_nr.cell.", "sb3_nr.schedulers.cell.")
_COMPILE_GC_THRESHOLD = 500_000  # compiling creates millions of objects, and collecting them often would dominate


def create_dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Create a lazily compiled kernel, which is cached on disk if numba finds a writable directory.

    :param function: The Python function.
    :param options: numba's target options.
    """
    dispatcher: Any = _KernelDispatcher(
        function, targetoptions=options | NO_RUNTIME_OPTIONS, pipeline_class=_KernelCompiler
    )
    with suppress(RuntimeError):  # numba can write neither beside the package nor in the home directory
        dispatcher._cache = _DependencyCache(dispatcher)
    return dispatcher


def is_cache_miss(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """Return whether a kernel has a disk cache that lacks an overload.

    :param dispatcher: The kernel.
    :param signature: The numba types of the overload's arguments.
    """
    disk_cache = dispatcher._cache
    if not isinstance(disk_cache, _DependencyCache):
        return False
    return disk_cache._index_key(signature, dispatcher.targetctx.codegen()) not in disk_cache._cache_file._load_index()


def get_entry_point(dispatcher: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
    """Return a compiled overload as a function that does not check the types of its arguments.

    :param dispatcher: The kernel.
    :param signature: One of `dispatcher.signatures`.
    """
    return dispatcher.get_overload(signature)


@cache
def log_compile_notice() -> None:
    """Tell the user, once per process, why there is a delay."""
    logging.getLogger(__name__).info("compiling for this machine, which takes some seconds and is done only once")


@cache
def _log_cache_error(directory: str, cause: str) -> None:
    logging.getLogger(__name__).warning(f"{directory}: cannot cache compiled code, so the next run compiles: {cause}")


class _KernelDispatcher(CPUDispatcher):
    """Compiled in full when Python calls it. Other kernels see its `_CalleeDispatcher`."""

    @cached_property
    def _callee(self) -> Any:
        options = self.targetoptions | {"no_cpython_wrapper": True}
        return _CalleeDispatcher(self.py_func, targetoptions=options, pipeline_class=_CalleeCompiler)

    @property
    def _numba_type_(self) -> Any:
        return self._callee._numba_type_

    def compile(self, signature: Any) -> Any:
        thresholds = gc.get_threshold()
        if thresholds[0]:  # 0 means that the program has disabled collection
            gc.set_threshold(max(thresholds[0], _COMPILE_GC_THRESHOLD))
        try:
            return super().compile(signature)
        finally:
            gc.set_threshold(*thresholds)


class _CalleeDispatcher(CPUDispatcher):
    """Compiles one overload for all literals and for both int32 and int64, where numba would compile one for each."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        argument_types = map(types.unliteral, arguments)
        widened_types = [types.int64 if numba_type == types.int32 else numba_type for numba_type in argument_types]
        return super().get_call_template(widened_types, keywords)


class _KernelCompiler(Compiler):
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        if self.state.func_id.modname.startswith(_PACKAGES_WITHOUT_WRAPAROUND):
            pipeline.passes = [
                (_UnsignedIndexPass if compiler_pass is NativeLowering else compiler_pass, description)
                for compiler_pass, description in pipeline.passes
            ]
            pipeline.finalize()
        return [pipeline]


class _UnsignedIndexLowering(Lower):
    """Casts the indices of arrays to unsigned integers, for which numba generates no wraparound."""

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        return super().lower_getitem(result_type, expression, array, index, self._cast_index(index, signature))

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        return super().lower_setitem(array, index, value, self._cast_index(index, signature))

    def _cast_index(self, index: Any, signature: Any) -> Any:
        array_type, index_type, *value_types = signature.args
        if not isinstance(array_type, types.Array) or self._has_negative_constant(index):
            return signature
        return signature.replace(args=(array_type, _convert_to_unsigned(index_type), *value_types))

    def _has_negative_constant(self, index: Any) -> bool:
        with suppress(KeyError, ConstantInferenceError):  # it is not a constant
            definition = self.func_ir.get_definition(index)
            if isinstance(definition, ir.Expr) and definition.op == "build_tuple":
                return any(map(self._has_negative_constant, definition.items))
            value = self.func_ir.infer_constant(index)
            return any(isinstance(item, int) and item < 0 for item in (value if isinstance(value, tuple) else [value]))
        return False


def _convert_to_unsigned(index_type: Any) -> Any:
    if isinstance(index_type, (types.Tuple, types.UniTuple)):
        return types.BaseTuple.from_types(list(map(_convert_to_unsigned, index_type.types)))
    return types.uintp if isinstance(index_type, types.Integer) else index_type


@register_pass(mutates_CFG=True, analysis_only=False)
class _UnsignedIndexPass(NativeLowering):
    _name = "sb3_nr_unsigned_index_lowering"
    lowering_class = _UnsignedIndexLowering


class _CalleeCompiler(_KernelCompiler):
    def compile_extra(self, function: Any) -> Any:
        log_compile_notice()
        self.state.flags.no_compile = True
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__name__)
        # There is no machine code to call. numba only needs a unique built-in function as the key of the overload.
        result = super().compile_extra(function)._replace(entry_point=[].copy)
        result.target_context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


class _LinkOnlyLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:  # numba would build a pass manager for each declaration too
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _TolerantCacheFile(IndexDataCacheFile):
    """Treats a damaged file as a cache miss. It may also name a class that an upgrade has renamed."""

    def save(self, key: Any, data: Any) -> None:
        # Damaged machine code still unpickles, and would crash the process, so it is stored with a checksum.
        payload = self._dump(data)
        try:
            super().save(key, (zlib.crc32(payload), payload))
        except OSError as error:  # The kernel has been compiled, so the run can continue.
            _log_cache_error(self._cache_path, error.strerror)

    def _load_index(self) -> Any:
        with suppress(Exception):  # unpickling can raise any exception
            return super()._load_index()
        return {}

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, payload = super().load(key)
            if zlib.crc32(payload) == checksum:
                return pickle.loads(payload)
        return None


class _DependencyCache(FunctionCache):
    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        self._cache_file = _TolerantCacheFile(self.cache_path, self._impl.filename_base, self._cache_file._source_stamp)
        self._dispatcher = dispatcher

    def _index_key(self, *arguments: Any) -> Any:
        return super()._index_key(*arguments), self._digest

    @cached_property
    def _digest(self) -> str:
        # These two files hold the compiler options.
        digest = hashlib.sha256(Path(__file__).read_bytes() + Path(__file__).with_name("decorators.py").read_bytes())
        for dependency in find_dependencies(self._dispatcher):
            if isinstance(dependency, CPUDispatcher):
                cache_file = getattr(vars(dependency)["_cache"], "_cache_file", None)  # None without a disk cache
                dependency = getattr(cache_file, "_source_stamp", None)
            digest.update(pickle.dumps(dependency))
        return digest.hexdigest()
