"""The Celery app. Its only message tells a worker to poll; the job queue itself is in the store.

A lost or duplicated message is therefore harmless. Messages are acknowledged early, because a
worker with late acknowledgement does not survive a restart of Redis.
"""

import logging
import ssl
from urllib.parse import parse_qsl, quote, urlsplit

from celery import Celery
from kombu.exceptions import OperationalError

from watchlearn.errors import Error
from watchlearn_server.store import Store
from watchlearn_server.store.connection import TIMEOUT_SECONDS

TASK_NAME = "watchlearn.work"
QUEUE_NAME = "wl:wakeups"
MAX_QUEUED_MESSAGES = 32

logger = logging.getLogger(__name__)


def create_app(redis_url: str) -> Celery:
    url = urlsplit(redis_url)
    query, (user, _, host) = dict(parse_qsl(url.query)), url.netloc.rpartition("@")
    if "password" in query:  # Celery does not read credentials from the query string.
        user = ":".join(quote(query.get(name, ""), safe="") for name in ("username", "password"))
    netloc, database = f"{user}@{host}" if user else host, query.get("db", 0)
    if url.scheme == "unix":
        broker = f"redis+socket://{netloc}{url.path}?virtual_host={database}"
    else:
        broker = f"{url.scheme}://{netloc}/{query.get('db', url.path.strip('/'))}"
    # The default fixups would set up Django for another application's DJANGO_SETTINGS_MODULE.
    app = Celery("watchlearn", broker=broker, fixups=[])
    if url.scheme == "rediss":  # By default, Celery does not verify certificates.
        verification = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
        ssl_options = {name: value for name, value in query.items() if name.startswith("ssl_")}
        app.conf.broker_use_ssl = verification | ssl_options
    app.conf.update(
        task_default_queue=QUEUE_NAME,
        task_ignore_result=True,
        task_publish_retry=False,
        accept_content=["json"],
        worker_disable_prefetch=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_transport_options={
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": 3,
            "socket_keepalive": True,
            "health_check_interval": 5,
        },
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app


def notify_workers(app: Celery, store: Store, worker_count: int) -> None:
    """Fill the Celery queue to `worker_count` messages, or to MAX_QUEUED_MESSAGES."""
    try:
        queued = store.leases.get_queue_length(QUEUE_NAME)
        for _ in range(min(worker_count, MAX_QUEUED_MESSAGES) - queued):
            app.send_task(TASK_NAME)
    except (Error, OperationalError) as error:
        logger.warning("workers could not be notified; the lease reaper will retry: %s", error)
