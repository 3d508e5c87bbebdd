import socket

import uvicorn

from watchlearn_server.config import initialize_process, notify_ready
from watchlearn_server.environments.registry import import_modules
from watchlearn_server.gateway.app import create_app


def main() -> None:
    config = initialize_process("gateway")
    import_modules(config.env_modules)
    options = uvicorn.Config(
        create_app(config),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=config.tls_cert,
        ssl_keyfile=config.tls_key,
    )
    options.load()
    notify_ready()
    uvicorn.Server(options).run([socket.socket(fileno=config.http_socket)])


if __name__ == "__main__":
    main()
