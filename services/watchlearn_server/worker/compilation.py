"""Reports that this process is compiling kernels, so that a job can show why it is not moving."""

from numba.core import event

from watchlearn_server.store import Store
from watchlearn_server.store.compilation import report_compilation


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Numba sends these events on a cache miss only. They nest."""

    depth = 0

    def on_start(self, _: event.Event) -> None:
        self.depth += 1

    def on_end(self, _: event.Event) -> None:
        self.depth -= 1


_listener = _CompilationListener()
event.register("numba:compile", _listener)


def report_if_compiling(store: Store, job: str) -> None:
    if _listener.depth:
        report_compilation(store.connection, store.jobs.get_info(job))
