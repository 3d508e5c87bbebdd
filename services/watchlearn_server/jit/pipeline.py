"""Compile a call tree as one program.

Numba optimises every function, with all that it calls, and makes machine code of it, so the work
for a leaf is repeated at each level above. Here callees stay as LLVM text, and the entry point is
optimised once, with everything else private to it. This leans on Numba's internals, which is why
pyproject.toml holds Numba to one minor version.
"""

from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Fragment(_Library):
    def finalize(self) -> None:
        self._finalized = True


class _Program(_Library):
    def finalize(self) -> None:
        needed = list(dict.fromkeys(self._linking_libraries))
        for library in needed:
            if isinstance(library, _Fragment):
                needed += [each for each in library._linking_libraries if each not in needed]
        self._linking_libraries: list[Any] = needed
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal  # Lets LLVM drop unused arguments.
        super()._optimize_final_module()


class CalleeCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _Fragment(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        # Numba knows a callee by its entry point, and any built-in that is unique will do for one.
        name = object().__sizeof__
        context.insert_user_function(name, result.fndesc, [result.library])
        return result._replace(entry_point=name)


class EntryCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Program(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)
