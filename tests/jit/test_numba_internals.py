"""What `sb3_nr._jit.numba_internals` assumes about numba. Run these first after an upgrade of numba."""

import errno
import importlib
import pickle
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from sb3_nr._jit.numba_internals import get_entry_point, is_cache_miss

KERNELS_SOURCE = """
import numpy as np
from sb3_nr._jit.decorators import kernel

@kernel
def add_one(number):
    return number + 1

@kernel
def sum_increments(narrow, wide):
    return add_one(1) + add_one(narrow[0]) + add_one(wide[0])

@kernel
def allocate_array():
    return np.zeros(3).sum()

@kernel
def read_row(matrix, row, column):
    return matrix[row, column], matrix[row, -1], matrix[row][-1], matrix[0, -1]
"""


@pytest.fixture
def kernels(tmp_path):
    """Kernels from a new file, so that their disk cache is empty."""
    path = tmp_path / "kernels.py"
    path.write_text(KERNELS_SOURCE)
    return runpy.run_path(str(path), run_name=__name__)


def is_loaded_from_cache(kernels):
    """Import `add_one` again, call it, and return whether it came from the disk cache."""
    add_one = runpy.run_path(kernels["__file__"], run_name=__name__)["add_one"]
    assert add_one(1) == 2
    return bool(add_one.stats.cache_hits)


# An override of a method that numba has renamed would silently do nothing.
@pytest.mark.parametrize(
    ("owner", "attribute", "user"),
    [
        ("numba.core.registry:CPUDispatcher", "_numba_type_", "_KernelDispatcher"),
        ("numba.core.registry:CPUDispatcher", "compile", "_KernelDispatcher"),
        ("numba.core.registry:CPUDispatcher", "get_call_template", "_CalleeDispatcher"),
        ("numba.core.registry:CPUDispatcher", "get_overload", "get_entry_point"),
        ("numba.core.compiler:Compiler", "compile_extra", "_CalleeCompiler"),
        ("numba.core.compiler:Compiler", "define_pipelines", "_KernelCompiler"),
        ("numba.core.lowering:Lower", "lower_getitem", "_UnsignedIndexLowering"),
        ("numba.core.lowering:Lower", "lower_setitem", "_UnsignedIndexLowering"),
        ("numba.core.codegen:JITCodeLibrary", "_optimize_functions", "_LinkOnlyLibrary"),
        ("numba.core.compiler:Flags", "no_compile", "_CalleeCompiler"),
        ("numba.core.codegen:JITCodeLibrary", "_optimize_final_module", "_LinkOnlyLibrary"),
        ("numba.core.codegen:JITCodeLibrary", "_finalize_final_module", "_LinkOnlyLibrary"),
        ("numba.core.caching:FunctionCache", "_index_key", "_DependencyCache"),
        ("numba.core.caching:IndexDataCacheFile", "_load_index", "is_cache_miss"),
        ("numba.core.caching:IndexDataCacheFile", "_dump", "_TolerantCacheFile"),
    ],
)
def test_private_attribute_exists(owner, attribute, user):
    message = f"numba {numba.__version__} has no {owner}.{attribute}, on which {user} relies"
    assert hasattr(pkgutil.resolve_name(owner), attribute), message


def test_nrt_option_disables_the_runtime(kernels):
    """Without the runtime, a kernel cannot allocate."""
    with pytest.raises(numba.errors.TypingError, match="zeros"):
        kernels["allocate_array"]()


@pytest.mark.parametrize(("module_name", "expected_value"), [(__name__, 5), ("sb3_nr.mac.grant", 2)])
def test_only_constant_indices_wrap_around_in_the_simulator(kernels, module_name, expected_value):
    """Without wraparound, column -1 of the second row is the element before that row."""
    importlib.import_module(module_name)
    read_row = runpy.run_path(kernels["__file__"], run_name=module_name)["read_row"]
    assert read_row(np.arange(6).reshape(2, 3), 1, -1) == (expected_value, 5, 5, 2)


def test_callee_is_compiled_once_and_only_linked(kernels):
    assert kernels["sum_increments"](np.ones(1, np.int32), np.ones(1, np.int64)) == 6
    add_one = kernels["add_one"]
    assert add_one.signatures == [], "a caller no longer sees `_KernelDispatcher._numba_type_`"
    assert add_one._callee.signatures == [(numba.int64,)], "`get_call_template` no longer merges integer types"
    (overload,) = add_one._callee.overloads.values()
    assert type(overload.library).__name__ == "_LinkOnlyLibrary", "numba no longer uses `Compiler.state.library`"


def test_cache_miss_ends_with_the_first_call(kernels):
    add_one = kernels["add_one"]
    signature = (numba.int64,)
    assert is_cache_miss(add_one, signature), "`create_dispatcher` could not install its cache"
    assert add_one(1) == 2
    assert not is_cache_miss(add_one, signature), "numba's cache index no longer uses `_index_key`"
    assert get_entry_point(add_one, signature)(2) == 3


MISSING_CLASS_PICKLE = b"cbuiltins\nRenamedClass\n."


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".nbi", b""),
        (".nbi", pickle.dumps(numba.__version__) + MISSING_CLASS_PICKLE),
        (".nbc", b""),
        (".nbc", MISSING_CLASS_PICKLE),
    ],
)
def test_unreadable_cache_file_causes_a_recompile(kernels, suffix, content):
    add_one = kernels["add_one"]
    add_one(1)
    (path,) = Path(add_one.stats.cache_path).glob(f"*{suffix}")
    path.write_bytes(content)
    assert not is_loaded_from_cache(kernels)
    assert is_loaded_from_cache(kernels)


def test_damaged_machine_code_causes_a_recompile(kernels):
    kernels["add_one"](1)
    (path,) = Path(kernels["add_one"].stats.cache_path).glob("*.nbc")
    content = bytearray(path.read_bytes())
    content[500:600] = bytes(value ^ 0xFF for value in content[500:600])  # within the object code
    path.write_bytes(content)
    assert not is_loaded_from_cache(kernels)
    assert is_loaded_from_cache(kernels)


def test_full_disk_names_the_cache_directory_and_the_kernel_runs(kernels, monkeypatch, caplog):
    def fail_to_write(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._save_data", fail_to_write)
    assert kernels["add_one"](1) == 2
    assert caplog.messages[-1].startswith(f"{kernels['add_one'].stats.cache_path}: cannot cache compiled code")


DEPENDENT_SOURCES = {
    "constants.py": "import numpy as np\nLIMIT = 1\nTABLE = np.array([0, 10])\nSTEP = 100",
    "exports.py": "from constants import LIMIT",
    "callee.py": """
from sb3_nr._jit.decorators import inline_kernel
from constants import STEP

@inline_kernel
def get_step():
    return STEP + 1000
""",
    "callers.py": """
from sb3_nr._jit.decorators import kernel
import callee, constants
from exports import LIMIT

@kernel
def get_limit():
    return LIMIT

@kernel
def get_entry(index):
    return constants.TABLE[index]

@kernel
def call_callee():
    return callee.get_step()

print(get_limit(), get_entry(1), call_callee(), end=" | ")
print(*(len(function.stats.cache_hits) for function in (get_limit, get_entry, call_callee)))
""",
}


def test_kernel_is_recompiled_exactly_when_a_dependency_changes(tmp_path):
    def run_callers():
        """Return the kernels' results and their cache hit counts."""
        command = [sys.executable, "-B", "-c", "import callers"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()

    def edit_source(file_name, old, new):
        (tmp_path / file_name).write_text(DEPENDENT_SOURCES[file_name].replace(old, new))

    for file_name, source in DEPENDENT_SOURCES.items():
        (tmp_path / file_name).write_text(source)
    assert run_callers() == "1 10 1100 | 0 0 0"
    edit_source("callee.py", "1000", "20000")
    assert run_callers() == "1 10 20100 | 1 1 0", "`_DependencyCache` no longer follows a callee's `_source_stamp`"
    edit_source("constants.py", "1", "2")
    assert run_callers() == "2 20 20200 | 0 0 0", "`_DependencyCache` no longer follows global constants"
