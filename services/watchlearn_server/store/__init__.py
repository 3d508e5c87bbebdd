"""The only package that accesses Redis. docs/architecture.md lists the keys."""

from pathlib import Path

from watchlearn.errors import NotFound
from watchlearn.models.teachers import DatasetTeacher
from watchlearn_server.store import backup, migration, restoration
from watchlearn_server.store.agents import AgentStore
from watchlearn_server.store.bandits import BanditStore
from watchlearn_server.store.chunks import ChunkStore
from watchlearn_server.store.connection import Connection
from watchlearn_server.store.datasets import DatasetStore
from watchlearn_server.store.instances import InstanceStore
from watchlearn_server.store.jobs import JobStore
from watchlearn_server.store.leases import LeaseStore
from watchlearn_server.store.studies import StudyStore
from watchlearn_server.store.submissions import SubmissionStore
from watchlearn_server.store.tokens import TokenStore


class Store:
    def __init__(self, url: str) -> None:
        self.connection = connection = Connection(url)
        self.chunks = ChunkStore(connection)
        self.jobs = JobStore(connection)
        self.leases = LeaseStore(connection)
        self.agents = AgentStore(connection)
        self.bandits = BanditStore(connection)
        self.datasets = DatasetStore(connection)
        self.tokens = TokenStore(connection)
        self.studies = StudyStore(connection)
        self.submissions = SubmissionStore(connection)
        self.instances = InstanceStore(connection)

    def back_up(self, file: Path) -> backup.BackupSummary:
        migration.migrate(self.connection)
        return backup.back_up(self.connection, file)

    def restore(self, file: Path) -> backup.BackupSummary:
        migration.migrate(self.connection)
        return restoration.restore(self.connection, file)

    def load_agent_file(self, agent: str) -> bytes:
        return self.agents.get_file(agent)

    def load_dataset_file(self, teacher: DatasetTeacher) -> bytes:
        if teacher.id is None:
            raise NotFound(
                "the service does not read paths; upload the file, and give the dataset's id"
            )
        return self.datasets.load(teacher.id).encode()

    def load_trial_file(self, name: str) -> bytes:
        try:
            return self.bandits.get_trial_file(name)
        except NotFound:
            if content := self.submissions.find_trial_file(name):
                return content
            raise
