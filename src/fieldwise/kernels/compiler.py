"""Numba's compiler without the work that kernels have no use for.

Numba optimises each function three times, partly to prune reference counts, and makes machine code for each helper
as well as for the kernel that inlines it. Here a kernel and its helpers are optimised once, together.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# They serve `with` blocks, closures, expressions of whole arrays, and inlining that LLVM does too.
_UNUSED_PASSES = {"with_lifting", "inline_closure_likes", "nopython_rewrites", "inline_overloads"}


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """Stays LLVM IR, to be linked into kernels."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """Numba asks this only to write an address into the machine code, of which there is none."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class KernelCompiler(Compiler):
    library_class = _KernelLibrary

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [(step, about) for step, about in pipeline.passes if step.name() not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class HelperCompiler(KernelCompiler):
    library_class = _HelperLibrary
