"""A study's trials and players as CSV, generated one player at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

from watchlearn.models.studies import NewStudy
from watchlearn_server.bandits.enrollment import EnrolledPlayer
from watchlearn_server.sheets import write_csv

type Row = dict[str, Any]


def generate_trial_csv(
    players: Iterable[EnrolledPlayer], with_reaction_times: bool, with_parameters: bool
) -> Iterator[bytes]:
    """Yield nothing if no player who is included has made a choice."""

    def build_rows(player: EnrolledPlayer) -> list[Row]:
        player_columns = {"group": player.group} if player.group else {}
        parameter_columns = _get_parameter_columns(player) if with_parameters else {}
        rows = player.to_rows()
        for step, row in enumerate(rows):
            if with_reaction_times:
                row["reaction_ms"] = player.reaction_ms.get(step)
            row |= player_columns | parameter_columns
        return rows

    return _generate_csv(build_rows(player) for player in players if not player.excluded)


def generate_player_csv(players: Iterable[EnrolledPlayer], study: NewStudy) -> Iterator[bytes]:
    def build_row(player: EnrolledPlayer) -> Row:
        info = player.get_info(study)
        columns = info.model_dump(mode="json", exclude={"id", "parameters"})
        columns |= {"excluded": int(info.excluded), "bonus": f"{info.bonus:.2f}"}
        return {"participant": player.id} | _get_parameter_columns(player) | columns

    return _generate_csv([build_row(player)] for player in players)


def _get_parameter_columns(player: EnrolledPlayer) -> Row:
    """The prefix keeps a parameter such as `session` from being read as a column of the fit."""
    return {f"link_{name}": value for name, value in player.parameters.items()}


def _generate_csv(batches: Iterable[list[Row]]) -> Iterator[bytes]:
    """All rows must have the same columns."""
    for index, rows in enumerate(filter(None, batches)):
        content = write_csv(rows)
        yield content.partition(b"\n")[2] if index else content
