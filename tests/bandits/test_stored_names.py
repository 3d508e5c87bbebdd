"""Fields whose Python name differs from their stored JSON key."""

from watchlearn.models.bandits import Design
from watchlearn_server.bandits.estimators import TrainingConfig
from watchlearn_server.bandits.players import BanditBlock


def test_zone_round_trips_with_its_stored_keys():
    stored = '{"games":["watch"],"teacher":"t","payoffs":[0.5],"looks":7,"shown":{"0":[[0,1]]}}'
    zone = BanditBlock.model_validate_json(stored)
    assert (zone.appearance_seed, zone.demonstrations) == (7, {0: [(0, 1)]})
    assert zone.model_dump_json() == stored


def test_estimator_cache_key_uses_the_stored_field_names():
    config = TrainingConfig.from_design(Design(arms=2))
    assert config.model_dump_json(by_alias=True) == (
        '{"payoffs":[{"arms":2,"low":0.0,"high":1.0}],"pulls":24,"most_experience":48,'
        '"network":"equivariant","ragged":false}'
    )
