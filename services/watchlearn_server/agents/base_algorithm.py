"""The off-policy algorithm that an agent with teachers builds on: DQN, or SAC for a Box."""

from watchlearn.models.agents import OffPolicySettings, QLearningSettings, SacSettings
from watchlearn_server.agents.base import AgentContext
from watchlearn_server.agents.dqn import Dqn
from watchlearn_server.agents.sac import Sac

type BaseAlgorithm = Dqn | Sac


def create_base_algorithm(settings: QLearningSettings, context: AgentContext) -> BaseAlgorithm:
    if not context.spaces.action.is_continuous:
        return Dqn.create(settings, context)
    shared_names = OffPolicySettings.model_fields.keys() - {"algorithm"}
    shared = {name: getattr(settings, name) for name in shared_names}
    return Sac.create(SacSettings().model_copy(update=shared), context)
