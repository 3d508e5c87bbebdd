"""The frozen policies of `trust`. Their number is fixed, so that compiled code can hold them."""

from watchlearn.models.agents import TrustSettings
from watchlearn.models.spaces import Spaces
from watchlearn_server.agents.policy import Policy, copy_parameters
from watchlearn_server.agents.trust.cloning import create_clone, supports_linear_clones
from watchlearn_server.state_tree import Scope, Scoped, State

# The deployed policy is copied to the one of the first three that has its architecture.
DEPLOYED_DEEP, DEPLOYED_LINEAR, DEPLOYED_SNAPSHOT, TRIAL_SNAPSHOT = range(4)
_FIRST_CLONE = 4


def get_clone_network(slot: int, is_linear: bool) -> int:
    return _FIRST_CLONE + 2 * slot + int(is_linear)


class PolicyStore:
    def __init__(
        self, settings: TrustSettings, spaces: Spaces, learner_policy: Policy, slot_count: int
    ) -> None:
        self._has_linear = supports_linear_clones(settings)
        templates = [
            create_clone(settings, spaces, 0, is_linear).policy
            for is_linear in (False, True)[: 1 + self._has_linear]
        ]

        def create_pair() -> list[Policy]:
            policies = list(map(_create_copy, templates))
            return [policies[0], policies[-1]]

        self.policies = [*create_pair(), _create_copy(learner_policy), _create_copy(learner_policy)]
        for _ in range(slot_count):
            self.policies += create_pair()

    def get_state(self) -> State:
        networks = [{"": p.network, "updates": p.network.update_counter} for p in self.policies]
        deployed = {"deep": networks[DEPLOYED_DEEP], "snapshot": networks[DEPLOYED_SNAPSHOT]}
        if self._has_linear:
            deployed["linear"] = networks[DEPLOYED_LINEAR]
        clones = networks[_FIRST_CLONE :: 1 if self._has_linear else 2]
        others = {"snapshot": networks[TRIAL_SNAPSHOT], "clones": clones}
        return {"deployed": deployed, "candidates": Scoped(Scope.RUN, others)}

    def store(self, index: int, source: Policy) -> None:
        copy_parameters(source, self.policies[index])

    def deploy(self, index: int) -> int:
        """Returns the index of the copy."""
        target = DEPLOYED_SNAPSHOT if index == TRIAL_SNAPSHOT else (index - _FIRST_CLONE) % 2
        self.store(target, self.policies[index])
        return target


def _create_copy(policy: Policy) -> Policy:
    return policy._replace(network=policy.network.create_copy())
