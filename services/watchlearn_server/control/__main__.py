import asyncio
import contextlib
import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import uvloop

from watchlearn.errors import Error
from watchlearn_server.config import ProcessConfig, initialize_process, notify_ready
from watchlearn_server.control.agent_cache import AgentCache
from watchlearn_server.control.service import ControlService, start_server
from watchlearn_server.environments.registry import import_modules
from watchlearn_server.store import Store

MAX_THREADS = 256  # Loads that wait for the compiler must not use up the threads for Redis calls.
# While a thread runs Python, the event loop waits this long for the GIL several times a message.
SWITCH_INTERVAL_SECONDS = 0.0001


async def serve(config: ProcessConfig) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    store, stop = Store(config.redis_url), asyncio.Event()
    instance = config.create_instance("control")
    agent_cache = AgentCache(store, server=instance.id)
    service = ControlService(store, agent_cache, config.token)
    server, instance.port = await start_server(config, service)
    instance.address, instance.tls = config.advertise, config.tls_cert is not None
    instance.beside_gateway = config.beside_gateway

    async def send_heartbeat() -> None:
        instance.streams = service.stream_count
        with contextlib.suppress(Error):
            await asyncio.to_thread(store.instances.send_heartbeat, instance)
            await service.abort_revoked_streams()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await send_heartbeat()
    notify_ready()
    while not stop.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 1)
        await send_heartbeat()
        await service.detach_idle_unary_streams()
    with contextlib.suppress(Error):
        store.instances.deregister(instance.id)
    await agent_cache.unload_all()
    await server.stop(0.2)


if __name__ == "__main__":
    process_config = initialize_process("control")
    import_modules(process_config.env_modules)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # A full collection stops every thread, and would visit all imported objects.
    uvloop.run(serve(process_config))
