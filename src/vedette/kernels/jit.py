"""Numba decorators, instruction set selection and the on-disk machine code cache."""

import ast
import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, cast

import numba
from llvmlite import binding
from numba.core import codegen, serialize
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.types.misc import unliteral
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from vedette.errors import ErrorCode, InputError
from vedette.io.files import write_atomically
from vedette.kernels.compiler import KernelCompiler, SubroutineCompiler
from vedette.progress import logger

InstructionPath = Literal["vnni", "avx2", "neon", "portable"]

# Fastest first.
_REQUIRED_FEATURES: dict[InstructionPath, set[str]] = {
    "vnni": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"},
    "avx2": {"avx2", "fma"},
    "neon": {"neon"},
    "portable": set(),
}
_FORCED_PATH = os.environ.get("VEDETTE_ISA", "")
_PACKAGE_NAME = __name__.partition(".")[0]
_PACKAGE_DIRECTORY = Path(sys.modules[_PACKAGE_NAME].__path__[0])
_SNAPSHOTTED_MODULES: set[str] = set()
_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SUBROUTINE_OPTIONS = _OPTIONS | {"no_cpython_wrapper": True, "_nrt": False}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a module-level function on first use. It releases the GIL and follows IEEE 754."""
    dispatcher = CPUDispatcher(function, {}, _OPTIONS | {"nogil": True}, KernelCompiler)
    dispatcher._cache = _CodeCache(function)
    return cast(Function, dispatcher)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call and that allocates nothing.

    It compiles faster than a `kernel`, and its arrays are passed without reference counting.
    """
    return cast(
        Function, CPUDispatcher(function, {}, dict(_SUBROUTINE_OPTIONS), SubroutineCompiler)
    )


def inline_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `subroutine` that is inlined into each caller: faster calls, slower compilation."""
    options = _SUBROUTINE_OPTIONS | {"forceinline": True}
    return cast(Function, _InlineDispatcher(function, {}, options, SubroutineCompiler))


@cache
def get_cpu_features() -> frozenset[str]:
    """Return the LLVM names of the instruction set extensions that compiled code may use."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def list_instruction_paths() -> list[InstructionPath]:
    """Return the instruction paths that this CPU supports, fastest first."""
    return [path for path, features in _REQUIRED_FEATURES.items() if features <= get_cpu_features()]


def get_instruction_path() -> InstructionPath:
    """Return the path that VEDETTE_ISA selects, or else the fastest that this CPU supports."""
    for path in list_instruction_paths():
        if _FORCED_PATH in ("", path):
            return path
    raise InputError(
        f"VEDETTE_ISA={_FORCED_PATH} is not an instruction path that this CPU supports. "
        f"Unset it, or set it to one of: {', '.join(list_instruction_paths())}.",
        ErrorCode.INVALID_OPTION,
    )


def _configure_target_cpu() -> None:
    """Correct LLVM's detection of this CPU. Numba reads these settings once, on first use."""
    config = numba.config
    if _FORCED_PATH == "avx2" and __cpu_features__.get("AVX2") and __cpu_features__.get("FMA3"):
        # By default, LLVM would use AVX-512 and VNNI wherever it could.
        config.CPU_NAME, config.CPU_FEATURES = "x86-64-v3", "+avx2,+fma"
    elif __cpu_features__.get("ASIMD") and config.CPU_FEATURES is None:
        # LLVM infers dotprod from the CPU's name, and lacks some names. NumPy queries the OS.
        dotprod = "+dotprod" if __cpu_features__["ASIMDDP"] else "-dotprod"
        config.CPU_FEATURES = f"{codegen.get_host_cpu_features()},+neon,{dotprod}".lstrip(",")
    get_cpu_features()


class _InlineDispatcher(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Share one specialization among all constants, which LLVM folds after inlining."""
        return super().get_call_template(tuple(map(unliteral, arguments)), keywords)


@cache
def _announce_compilation() -> None:
    """Explain the delay on a terminal, once in a process."""
    if sys.stderr and sys.stderr.isatty():
        logger.warning("Compiling kernels for this machine. Later runs load them from a cache.")


class _CodeCache:
    """Replaces Numba's cache, which does not detect changes to a function's callees.

    Each signature and target has its own file, so processes never race on an index. A file holds
    its source paths, a checksum and the code. With the paths stored, a cache hit parses no source:
    while those sources are unchanged, so are their imports.

    Numba calls `load_overload` and `save_overload`, and reads `cache_path`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._source = Path(function.__code__.co_filename)
        self.cache_path = str(self._source.parent / "__pycache__")
        _snapshot_imported_sources(self._source)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Machine code needs only the runtime. Numba would also load its whole compiler.
        rtsys.initialize(context)
        for file in self._iter_cache_files(signature):
            with suppress(OSError):
                header, _, content = file.read_bytes().partition(b"\0\0")
                sources = (Path(os.fsdecode(path)) for path in header.split(b"\0"))
                checksum, payload = content[:32], content[32:]
                if checksum == _compute_checksum(sources, payload):
                    return _deserialize_code(payload, context)
        _announce_compilation()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # Their addresses are valid in this process only.
            return
        try:
            sources = _find_dependencies(self._source)
        except OSError, SyntaxError:  # Without readable sources, a change could not be detected.
            return
        payload = _serialize_code(compiled)
        header = b"\0".join(map(os.fsencode, sources))
        content = header + b"\0\0" + _compute_checksum(sources, payload) + payload
        for file in self._iter_cache_files(signature):
            with suppress(OSError):
                write_atomically(file, content)
                return

    def _iter_cache_files(self, signature: Any) -> Iterator[Path]:
        """Yield the candidate cache files for `signature`, in order of preference."""
        target = cpu_target.target_context.codegen().magic_tuple()
        python_tag = sys.implementation.cache_tag
        key = self._source, signature, target, get_instruction_path(), python_tag
        name = f"{self._name}-{hashlib.sha256(str(key).encode()).hexdigest()[:16]}.nbc"
        if numba.config.CACHE_DIR:
            yield Path(numba.config.CACHE_DIR, name)
            return
        yield Path(self.cache_path, name)
        from platformdirs import user_cache_path  # Imported only on a cache miss.

        yield user_cache_path("vedette") / "kernels" / name


def _serialize_code(compiled: Any) -> bytes:
    (name, kind, (machine_code, bitcode)), *fields, environments = compiled._reduce()
    # Loading an environment imports a part of Numba's compiler. Code reads only its constants.
    environments = [environment for environment in environments if environment.consts]
    # Numba parses the bitcode on each load, though a call from Python needs only this name of it.
    entry_point = compiled.fndesc.llvm_cpython_wrapper_name
    stub = binding.parse_assembly(f'define void @"{entry_point}"() {{ unreachable }}').as_bitcode()
    library = name, kind, (machine_code, stub)
    return bytes(serialize.dumps((bitcode, library, *fields, environments)))


def _deserialize_code(payload: bytes, context: Any) -> Any:
    """Return a `CompileResult` whose bitcode is parsed only if another kernel links it."""
    bitcode, *fields = pickle.loads(payload)
    compiled = CompileResult._rebuild(context, *fields)
    compiled.library._get_module_for_linking = partial(binding.parse_bitcode, bitcode)
    return compiled


def _compute_checksum(sources: Iterable[Path], payload: bytes) -> bytes:
    """Return a SHA-256 digest of Numba's version, the contents of `sources`, and `payload`."""
    parts = [numba.__version__.encode(), *map(_read_source, sources), payload]
    return hashlib.sha256(b"\0".join(parts)).digest()


@cache
def _read_source(file: Path) -> bytes:
    """Return the contents of `file` as this process first read them."""
    return file.read_bytes()


@cache
def _snapshot_imported_sources(source: Path) -> None:
    """Read `source` and the package's imported modules while they match the code in memory.

    Otherwise an edit or upgrade before a kernel's first call would cache old code as current.
    """
    names = {name for name in list(sys.modules) if name.startswith(_PACKAGE_NAME)}
    files = (
        getattr(sys.modules.get(name), "__file__", None) for name in names - _SNAPSHOTTED_MODULES
    )
    for file in (source, *filter(None, files)):
        with suppress(OSError):
            _read_source(Path(file))
    _SNAPSHOTTED_MODULES.update(names)


@cache
def _find_dependencies(source: Path) -> list[Path]:
    """Return `source` and each file of the package that it imports, directly or transitively."""
    dependencies = [source]
    for file in dependencies:
        dependencies += sorted(_find_imported_files(file).difference(dependencies))
    return dependencies


@cache
def _find_imported_files(file: Path) -> set[Path]:
    stems = _resolve_imports(ast.parse(_read_source(file)), file)
    candidates = (path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py"))
    return set(filter(Path.is_file, candidates))


def _resolve_imports(node: ast.AST, file: Path) -> Iterator[Path]:
    """Yield the suffixless path of each module that the imports under `node` may refer to."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:
                root, *parts = alias.name.split(".")
                if root == _PACKAGE_NAME:  # `import a.b.c` also exposes `a` and `a.b`.
                    for depth in range(len(parts) + 1):
                        yield _PACKAGE_DIRECTORY.joinpath(*parts[:depth])
        case ast.ImportFrom(module=module, names=aliases, level=level):
            parts = module.split(".") if module else []
            if level or parts[0] == _PACKAGE_NAME:
                parent = file.parents[level - 1] if level else _PACKAGE_DIRECTORY.parent
                yield (stem := parent.joinpath(*parts))
                yield from (stem / alias.name for alias in aliases)  # These may be submodules.
        case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=runtime_branch):
            children = runtime_branch
    for child in children:
        yield from _resolve_imports(child, file)


_configure_target_cpu()
