"""Numba's compiler pipeline, without the steps that cost time and make a kernel no faster."""

import operator
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from numba.core import cgutils, codegen
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites
from numba.core.types.containers import StarArgTuple
from numba.core.untyped_passes import InlineClosureLikes
from numba.cpython.builtins import cast_int, do_minmax
from numba.extending import intrinsic

_WRAPPER_MODULE_NAME = "wrapper"
"""Of the LLVM module that unboxes a kernel's arguments."""


def _create_extremum(comparison: Callable[[Any, Any], Any]) -> Any:
    """Return `min` or `max` of several numbers, or of one tuple of them."""

    def define_extremum(typing_context: Any, *argument_types: Any) -> Any:
        is_tuple = len(argument_types) == 1
        value_types = list(argument_types[0] if is_tuple else argument_types)

        def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            values = cgutils.unpack_tuple(builder, values[0]) if is_tuple else values
            return do_minmax(context, builder, value_types, values, comparison)

        result_type = typing_context.unify_types(*value_types)
        return result_type(StarArgTuple.from_types(argument_types)), emit

    return intrinsic(define_extremum)


_BUILTINS = {
    "int": cast_int,
    "max": _create_extremum(operator.gt),
    "min": _create_extremum(operator.lt),
}
"""Numba's own are functions, which it compiles for each combination of types and options."""


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Does not optimize the wrapper, whose time is spent in calls to CPython."""

    def add_ir_module(self, module: Any) -> None:
        if module.name == _WRAPPER_MODULE_NAME:
            for function in module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration and module.name != _WRAPPER_MODULE_NAME:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _SubroutineLibrary(_KernelLibrary):
    """Holds only IR, which is optimized and compiled as a part of each kernel that links it.

    Numba would also optimize it and generate machine code that never runs, at each call depth.
    """

    codegen = SimpleNamespace(set_env=lambda name, environment: None)
    """Numba would store the environment's address in the machine code."""

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class KernelCompiler(Compiler):  # type: ignore[misc]
    _library_type = _KernelLibrary

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = self._library_type(self.state.targetctx.codegen(), function.__name__)
        self.state.library.enable_object_caching()
        namespace = _BUILTINS | function.__globals__
        return super().compile_extra(
            FunctionType(
                function.__code__, namespace, None, function.__defaults__, function.__closure__
            )
        )


class SubroutineCompiler(KernelCompiler):
    _library_type = _SubroutineLibrary

    def define_pipelines(self) -> list[Any]:
        """Omit the passes for comprehensions and array expressions, both of which allocate."""
        [pipeline] = super().define_pipelines()
        omitted_passes = InlineClosureLikes, NopythonRewrites
        pipeline.passes = [item for item in pipeline.passes if item[0] not in omitted_passes]
        return [pipeline]
