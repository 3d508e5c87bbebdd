import csv
import io
import math
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import watchlearn
from watchlearn.models.bandits import BanditFitSpec
from watchlearn.models.studies import Move, NewStudy
from watchlearn_server.bandits.players import Player
from watchlearn_server.bandits.tables import read_trial_table
from watchlearn_server.bandits.trials import read_trials
from watchlearn_server.sheets import write_csv

HEADER = "participant,sitting,bandit,trial,who,arm,reward"
ROWS = [
    "p1,1,a,1,other,2,",
    "p1,1,a,2,self,2,1",
    "p1,1,a,3,self,,",
    "p1,1,a,10,self,1,0",
    "p1,2,a,1,self,1,1",
    "p2,1,a,1,self,2,0",
]
VALID_CSV = "\n".join([HEADER, *ROWS])


def parse_trials(content, **options):
    spec = BanditFitSpec(trials="", **options)
    content = content.encode() if isinstance(content, str) else content
    return read_trials(read_trial_table(content, spec), spec.codes)


def list_values(column):
    return [None if math.isnan(value) else value for value in column.tolist()]


def parse_columns(content, **options):
    columns = parse_trials(content, **options)[0]._asdict()
    return [list_values(column) for name, column in columns.items() if name != "row_numbers"]


def make_csv(separator=",", **columns):
    """A table of participant p, unless it has its own column for the participant."""
    row_count, text = len(next(iter(columns.values()))), io.StringIO()
    if not columns.keys() & {"participant", "subjID"}:
        columns["participant"] = ["p"] * row_count
    csv.writer(text, delimiter=separator).writerows([columns, *zip(*columns.values(), strict=True)])
    return text.getvalue()


def make_workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for text in sheets:
        sheet = book.create_sheet()
        for line in text.splitlines():
            sheet.append([float(c) if c.isdigit() else c or None for c in line.split(",")])
    book.save(file)
    return file.getvalue()


def test_valid_table_is_parsed():
    trials, labels = parse_trials(VALID_CSV)
    assert (labels.participants, labels.arms) == (["p1", "p2"], ["1", "2"])
    assert trials.bandits.tolist() == [0, 0, 0, 0, 1, 2]  # Each sitting has its own bandits.
    assert trials.arms.tolist() == [1, 1, -1, 0, 0, 1]
    assert list_values(trials.rewards) == [None, 1, None, 0, 1, 0]


@given(
    st.permutations(ROWS),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "\ufeff", "My study\n\n"]),
    st.randoms(),
)
def test_parsing_is_invariant_to_csv_dialect_and_row_order(rows, separator, preamble, random):
    def vary_format(cell):
        return random.choice(
            [cell, cell.upper(), f" {cell} ", f'"{cell}"', f"{cell}.0" if cell.isdigit() else cell]
        )

    lines = [separator.join(map(vary_format, line.split(","))) for line in [HEADER, *rows]]
    assert parse_columns(
        preamble + random.choice(["\n", "\r\n", "\n\n"]).join(lines)
    ) == parse_columns(VALID_CSV)


def test_xlsx_and_custom_columns_and_codes_are_parsed():
    assert parse_columns(make_workbook("Notes", VALID_CSV)) == parse_columns(VALID_CSV)
    custom_csv = (
        VALID_CSV.replace("participant", "Subject ID")
        .replace("arm", "key")
        .replace("self", "A")
        .replace("other", "B")
    )
    custom_csv = (
        custom_csv.replace(",1\n", ",gold\n").replace(",0", ",dust").replace("A,,", "A,-99,")
    )
    codes = {"other": "B", "rewarded": "gold", "missing": -99}
    assert parse_columns(custom_csv, columns={"arm": "key"}, codes=codes) == parse_columns(
        VALID_CSV
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (
            VALID_CSV.replace("self", "0").replace("other", "1"),
            "row 2, column who: is '1' the participant",
        ),
        (VALID_CSV.replace("10,self", "10,slef"), "row 5, column who"),
        (VALID_CSV.replace("2,self,2,1", "2,self,2,5"), "column reward: .* third value"),
        (VALID_CSV.replace(",0", ",2"), "column reward: which of 1 and 2"),
        (VALID_CSV.replace("10,self,1", "10,self,l"), "row 5, column arm"),
        (VALID_CSV.replace("self,,", "self,99,"), "row 4, column arm: is '99' an arm"),
        (VALID_CSV.replace("a,10", "a,ten"), "row 5, column trial"),
        (VALID_CSV.replace("p2", ""), "row 7, column participant"),
        (VALID_CSV.replace("sitting", "day"), "row 6, column trial: row 2 has the same"),
        (VALID_CSV.replace("a,2,self", "a,1,self"), "--first"),
        (VALID_CSV + ",extra", "row 7 has more cells"),
        (
            VALID_CSV.replace("arm", "key"),
            "name the column for --arm.*suggests: --participant participant",
        ),
        (VALID_CSV.replace("arm", "choice,response"), "could be 'choice' and 'response'"),
        (make_workbook(VALID_CSV, VALID_CSV), "several sheets"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        (b"PK\3\4 and no more", "the file is damaged"),
        (VALID_CSV.replace(",a,", ",7,").replace("7,10", "#REF!,10"), "row 5, column bandit"),
        (HEADER, "no rows"),
        (VALID_CSV + "\nTotal,,,,,,2", "row 8 is a totals row"),
        (VALID_CSV + "\n,,,,Mean:,,0.5", "row 8 is a totals row"),
        (VALID_CSV.replace("p1", "aB3x").replace("p2", "Ab3X"), "row 7, column participant: is"),
        (VALID_CSV.replace("p2", "P1"), "row 7, column participant: is 'P1' the participant 'p1'"),
        (VALID_CSV.replace("p1,1,a,10", "p1.,1,a,10"), "row 5, column participant: is 'p1.'"),
        (VALID_CSV + "\nTotal,7,7,7,7,7,2", "row 8 is a totals row"),
    ],
    ids=range(24),
)
def test_invalid_table_error_names_the_cause(content, expected_message):
    with pytest.raises(watchlearn.InvalidInput, match=expected_message):
        parse_trials(content)


ARMS, REWARDS = [1, 2, 2, 1] * 5, [1, 0, 1, 0, 0] * 4


@pytest.mark.parametrize(
    ("arm", "reward", "count"),
    [(0, "", 1), (0, 0, 8), (-1, 0, 3), (3, "NA", 6), (0, 1, 1)],
)
def test_a_code_for_timeouts_is_not_read_as_an_arm(arm, reward, count):
    content = make_csv(arm=ARMS + [arm] * count, reward=REWARDS + [reward] * count)
    with pytest.raises(watchlearn.InvalidInput, match=f"row 22, column arm: is '{arm}' an arm"):
        parse_trials(content)
    trials, labels = parse_trials(content, codes={"arms": [1, 2, arm]})
    assert labels.arms == ["1", "2", str(arm)]
    trials, labels = parse_trials(content, codes={"missing": arm})
    assert (labels.arms, (trials.arms < 0).sum()) == (["1", "2"], count)
    assert list_values(trials.rewards) == REWARDS + [None] * count


def test_integers_in_exponent_notation_are_read():
    columns = {"arm": ARMS, "reward": REWARDS, "trial": range(20)}
    formatted = {name: [f"{value:.18e}" for value in values] for name, values in columns.items()}
    assert parse_columns(make_csv(**formatted)) == parse_columns(make_csv(**columns))


def test_three_arms_numbered_from_zero_are_read():
    assert parse_trials(make_csv(arm=[0, 1, 2, 2] * 5, reward=REWARDS))[1].arms == ["0", "1", "2"]


@pytest.mark.parametrize("typo", ["novice.", "novce", "no vice"])
def test_a_misspelt_condition_is_a_question(typo):
    conditions = ["novice"] * 9 + [typo] + ["expert"] * 10
    content = make_csv(arm=ARMS, reward=REWARDS, bandit=[1] * 10 + [2] * 10, condition=conditions)
    with pytest.raises(watchlearn.InvalidInput, match=f"row 11, column condition: is '{typo}'"):
        parse_trials(content)


@pytest.mark.parametrize(("case_sensitive", "expected_count"), [(True, 2), (False, 1)])
def test_case_of_ids_is_an_option(case_sensitive, expected_count):
    content = make_csv(participant=["aB3x"] * 10 + ["Ab3X"] * 10, arm=ARMS, reward=REWARDS)
    _, labels = parse_trials(content, codes={"case_sensitive": case_sensitive})
    assert len(labels.participants) == expected_count


def test_blocks_that_reuse_bandit_labels_are_not_merged():
    columns = {"arm": ARMS, "reward": REWARDS, "bandit": ["a"] * 20, "block": [1] * 10 + [2] * 10}
    expected = [0] * 10 + [1] * 10
    assert parse_trials(make_csv(**columns))[0].bandits.tolist() == expected
    assert parse_trials(make_csv(**columns, trial=[*range(10)] * 2))[0].bandits.tolist() == expected
    continuous = make_csv(**columns, trial=range(20))
    with pytest.raises(watchlearn.InvalidInput, match="row 12, column block: does a new block"):
        parse_trials(continuous)
    assert parse_trials(continuous, columns={"sitting": "block"})[0].bandits.tolist() == expected
    assert parse_trials(continuous, ignore="block")[0].bandits.tolist() == [0] * 20


def test_conditions_with_no_bandit_column_are_a_question():
    content = make_csv(arm=ARMS, reward=REWARDS, condition=["gain", "loss"] * 10)
    with pytest.raises(watchlearn.InvalidInput, match=r"row 3, column condition: .* own bandit"):
        parse_trials(content)
    assert parse_trials(content, columns={"bandit": []})[0].bandits.max() == 0


def test_hbayesdm_layouts_need_no_options():
    ids, trial = [1, 1, 2, 2], [1, 2, 1, 2]
    content = make_csv("\t", subjID=ids, trial=trial, choice=[1, 2, 2, 1], outcome=[1, -1, -1, 1])
    trials, _ = parse_trials(content)
    assert (trials.bandits.tolist(), trials.rewards.tolist()) == ([0, 0, 1, 1], [1, -1, -1, 1])
    assert trials.is_own.all()
    content = make_csv("\t", subjID=ids, choice=trial, gain=[100, 50, 0, 50], loss=[0, -250, 0, 25])
    assert parse_trials(content)[0].rewards.tolist() == [100, -200, 0, 25]


@pytest.mark.parametrize(
    "cells", [["12.5", "-3", "1e2", "47", ""], ["12,5", "\N{MINUS SIGN}3", "100,0", "+47", "NA"]]
)
def test_rewards_in_points_are_read(cells):
    trials, _ = parse_trials(make_csv(";", arm=ARMS[:5], points=cells))
    assert list_values(trials.rewards) == [12.5, -3, 100, 47, None]


@pytest.mark.parametrize(
    ("cell", "expected_message"),
    [
        ("1,250", "thousands"),
        ("2.000", "thousands"),
        ("-999", "far from"),
        ("n.a.", "not a number"),
        ("1e99", "limit"),
    ],
)
def test_an_ambiguous_reward_is_a_question(cell, expected_message):
    with pytest.raises(
        watchlearn.InvalidInput, match=f"row 6, column reward: .*{expected_message}"
    ):
        parse_trials(make_csv(arm=ARMS[:5], reward=[10, 55, 72, 31, cell]))


def test_points_option_accepts_a_rare_amount():
    trials, _ = parse_trials(make_csv(arm=ARMS, reward=[*REWARDS[1:], 5]), codes={"points": True})
    assert trials.rewards[-1] == 5


@pytest.mark.parametrize(
    "column",
    [
        {"forced": [1, 1, 0, 0]},
        {"is_free": ["FALSE", "FALSE", "TRUE", "TRUE"]},
        {"phase": ["forced", "Forced", "free", "free"]},
    ],
)
def test_forced_trials_are_read(column):
    trials, _ = parse_trials(make_csv(arm=ARMS[:4], reward=REWARDS[:4], **column))
    assert trials.forced.tolist() == [True, True, False, False]


def test_demonstrations_under_an_unknown_header_are_not_taken_for_choices():
    trials, _ = parse_trials(make_csv(arm=ARMS[:4], reward=REWARDS[:4], turn=["dem", "p"] * 2))
    assert trials.is_own.tolist() == [False, True, False, True]
    content = make_csv(arm=ARMS[:4], reward=REWARDS[:4], recipient=["self", "other"] * 2)
    with pytest.raises(watchlearn.InvalidInput, match=r"row 3, column recipient: .* --who"):
        parse_trials(content)
    assert parse_trials(content, ignore="recipient")[0].is_own.all()
    with pytest.raises(watchlearn.InvalidInput, match="name it with --who"):
        parse_trials(make_csv(arm=ARMS[:4], reward=REWARDS[:4]), codes={"other": 1})


@pytest.mark.parametrize("own", ["p", "self"])
def test_a_demonstrator_with_any_name_is_not_taken_for_the_participant(own):
    content = make_csv(arm=ARMS[:4], reward=REWARDS[:4], turn=[own, "Zoë"] * 2)
    with pytest.raises(watchlearn.InvalidInput, match=r"row 3, column turn: does 'Zoë' .* --who"):
        parse_trials(content)
    assert parse_trials(content, codes={"other": "Zoë"})[0].is_own.tolist() == [True, False] * 2


def test_partner_columns_become_demonstrations():
    content = make_csv(
        choice=[1, 2], outcome=[0, 1], partner_choice=[2, ""], partner_outcome=[1, ""]
    )
    with pytest.raises(watchlearn.InvalidInput, match="--first other"):
        parse_trials(content)
    before, _ = parse_trials(content, codes={"first": "other"})
    assert (before.choosers.tolist(), before.arms.tolist()) == ([0, -1, 0, -1], [1, 0, -1, 1])
    assert list_values(before.rewards) == [1, 0, None, 1]
    after, _ = parse_trials(content, codes={"first": "own"})
    assert (after.choosers.tolist(), after.arms.tolist()) == ([-1, 0, -1, 0], [0, 1, 1, -1])


def test_bandits_with_their_own_arm_labels_have_two_arms():
    trials, labels = parse_trials(make_csv(pair=[1, 1, 2, 2], arm="ABDC", reward=REWARDS[:4]))
    assert (labels.arms, trials.arms.tolist()) == (["a/c", "b/d"], [0, 1, 1, 0])


def make_long_csv(**columns):
    """40 choices of participant p. Each column is repeated to that length."""
    columns = {"arm": [1, 2, 2, 1, 2], "reward": [1, 0, 1, 0, 0, 1, 1]} | columns
    return make_csv(**{name: np.resize(values, 40) for name, values in columns.items()})


def count_bandits(content, **options):
    return parse_trials(content, **options)[0].bandits.max() + 1


@pytest.mark.parametrize(
    ("name", "values", "row", "answer"),
    [
        ("type", [12, 34], 3, {"bandit": "type"}),
        ("stimulus", ["dog", "cat"], 3, {"bandit": "stimulus"}),
        ("task", [0] * 20 + [1] * 20, 22, {"bandit": "task"}),
        ("phase", ["Practice"] * 10 + ["main"] * 30, 12, {"sitting": "phase"}),
        ("is_practice", [True] * 10 + [False] * 30, 12, {"sitting": "is_practice"}),
        ("group", ["a"] * 20 + ["b"] * 20, 22, {"participant": ["group", "participant"]}),
    ],
)
def test_an_unused_column_that_may_separate_bandits_is_a_question(name, values, row, answer):
    content, (role,) = make_long_csv(**{name: values}), answer
    with pytest.raises(
        watchlearn.InvalidInput, match=f"row {row}, column {name}: .*--{role} {name}"
    ):
        parse_trials(content)
    assert (count_bandits(content, columns=answer), count_bandits(content, ignore=name)) == (2, 1)


@pytest.mark.parametrize(
    "columns",
    [
        {"stimulus": ["dog", "cat", "cat", "dog", "cat"]},  # It describes the chosen arm.
        {"group": ["a"], "type": [12]},
        {"phase": ["acquisition"] * 20 + ["reversal"] * 20, "trial": range(40)},
        {"loss": [0, 1, 0, 1, 1, 0, 0]},  # It is 1 - reward.
    ],
)
def test_an_unused_column_that_separates_nothing_needs_no_option(columns):
    assert count_bandits(make_long_csv(**columns)) == 1


@pytest.mark.parametrize(
    ("name", "values", "expected_message"),
    [
        ("state", [0] * 10 + [1] * 10, "row 12, column state: is it a hidden state"),
        ("bandit", list("abbab"), "column bandit: does it name the chosen arm"),
    ],
)
def test_a_column_that_may_not_be_the_bandit_is_a_question(name, values, expected_message):
    content = make_long_csv(**{name: values})
    with pytest.raises(watchlearn.InvalidInput, match=expected_message):
        parse_trials(content)
    assert count_bandits(content, columns={"bandit": name}) == 2
    assert count_bandits(content, ignore=name) == 1


@pytest.mark.parametrize("states", [[0, 1], [0] * 20 + [1] * 20])
def test_interleaved_and_consecutive_states_are_bandits(states):
    assert count_bandits(make_long_csv(state=states)) == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"bandit": [1] * 20 + [2] * 20, "arm": [1] * 20 + [2] * 20},
        {"bandit": np.arange(40) // 2, "reward": [0, 1]},
        {"participant": range(40)},
    ],
)
def test_regular_choices_and_rewards_need_no_option(columns):
    assert len(parse_trials(make_long_csv(**columns))[0].arms) == 40


def test_row_ids_are_not_read_as_participants():
    content = make_long_csv(participant=range(40)).replace("participant", "id")
    with pytest.raises(watchlearn.InvalidInput, match="column id: every id has one choice"):
        parse_trials(content)


def test_a_running_total_is_not_read_as_rewards():
    content = make_long_csv(reward=np.arange(40) // 2)
    with pytest.raises(watchlearn.InvalidInput, match=r"column reward: .* running total"):
        parse_trials(content)
    assert parse_trials(content, codes={"points": True})[0].rewards[-1] == 19


def test_losses_beside_nonnegative_rewards_are_a_question():
    content = make_long_csv(reward=[100, 50], penalty=[0, 0, 250])
    with pytest.raises(watchlearn.InvalidInput, match=r"row 4, column penalty: .*--loss penalty"):
        parse_trials(content)
    trials, _ = parse_trials(content, columns={"loss": "penalty"})
    assert trials.rewards[:3].tolist() == [100, 50, -150]


@pytest.mark.parametrize("header", ["id,response,chosen_image,reward", "id,choice,feedback,points"])
def test_rival_columns_for_one_role_are_a_question(header):
    with pytest.raises(watchlearn.InvalidInput, match="it could be"):
        parse_trials(f"{header}\np,1,1,0\np,2,2,1")


def test_pairs_on_offer_are_not_read_as_one_bandit():
    columns = {"left": list("ACBD"), "right": list("BDAC"), "arm": list("ADADBCBC")}
    with pytest.raises(watchlearn.InvalidInput, match="are only left and right on offer"):
        parse_trials(make_long_csv(**columns))
    assert parse_trials(make_long_csv(**columns, pair=[1, 2]))[1].arms == ["a/c", "b/d"]


def test_stimuli_that_are_paired_anew_for_each_participant_are_two_arms():
    columns = {"participant": ["p"] * 20 + ["q"] * 20, "pair": [1, 2]}
    arms = list("ACBD" * 5 + "ABCD" * 5)
    trials, labels = parse_trials(make_long_csv(**columns, arm=arms))
    assert (labels.arms, trials.arms.tolist()) == (["option 1", "option 2"], [0, 1] * 20)


def test_a_study_has_the_arms_of_its_design():
    player = Player.create_for_study(
        NewStudy(name="s", design={"arms": 12, "pulls": 3, "blocks": ["play-play"]})
    )
    for step in range(6):
        player.apply_move(Move(step=step, arm=2 + step % 2 * 5))
    trials, labels = parse_trials(write_csv(player.to_rows()))
    assert (len(labels.arms), trials.arms.tolist()) == (12, [2, 7] * 3)
    assert np.ptp(trials.bandits) == 0  # Both games are on one bandit.


def test_trials_are_found_beside_the_spec():
    Path("study").mkdir()
    Path("study/trials.csv").write_text(VALID_CSV)
    Path("study/spec.yaml").write_text("{kind: bandit-fit, trials: trials.csv}")
    assert watchlearn.load_spec("study/spec.yaml").trials == "study/trials.csv"
