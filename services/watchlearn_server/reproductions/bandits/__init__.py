"""Martinez, Frank and Haber, CogSci 2024. docs/bandits.md lists our interpretations."""

from pathlib import Path

from watchlearn.models.bandit_results import BanditResult
from watchlearn.models.bandits import BanditSpec
from watchlearn.models.job_result import Table
from watchlearn.models.statistics import format_number
from watchlearn_server.analysis import bandit_figures, figures
from watchlearn_server.analysis.bandit_figures import RewardPoint
from watchlearn_server.analysis.report import Contents, render_report, write_files
from watchlearn_server.bandits.experiment import load_human_means, load_means
from watchlearn_server.reproductions.verdicts import Runner

# The paper's condition-level table: r and RMSE for reward, then for what it calls entropy.
PUBLISHED_AGREEMENT = {
    "thompson naive": (0.703, 1.648, 0.712, 5.703),
    "thompson choice-only": (0.974, 1.028, 0.930, 5.387),
    "thompson choice-reward": (0.976, 0.869, 0.917, 5.221),
    "ucb naive": (0.617, 2.592, 0.556, 4.968),
    "ucb choice-only": (0.895, 1.864, 0.789, 4.415),
    "ucb choice-reward": (0.900, 2.042, 0.785, 4.185),
}
NOTES = [
    "The paper is Martinez, Frank and Haber, CogSci 2024. The means of its participants and of its "
    "models are from GitHub langcog/social-rl-analysis (MIT licence). What it calls entropy is the "
    "variance of the chosen arm's position.",
    "Nothing here is fitted to the participants. But the modelling code is private, and our "
    "readings of the paper were inferred with its results in view.",
]


class Reproduction(BanditResult):
    def tables(self) -> list[Table]:
        header = ["Model", "Reward: r", "RMSE", "Position variance: r", "RMSE"]
        rows = [
            [model.name]
            + [
                f"{format_number(value and round(value, 3))} ({published:.3f})"
                for value, published in zip(
                    reproduced, PUBLISHED_AGREEMENT[model.name], strict=True
                )
            ]
            for model in self.models
            if model.name in PUBLISHED_AGREEMENT
            for reward, variance in [(model.humans["reward"], model.humans["position_variance"])]
            for reproduced in [(reward.r, reward.rmse, variance.r, variance.rmse)]
        ]
        return [Table("Agreement with people: ours (the paper's)", header, rows), *super().tables()]


def reproduce(run_job: Runner, output_directory: Path, quick: bool) -> Reproduction:
    spec = BanditSpec(name="Social bandits, reproduced", runs=500 if quick else 5000)
    result = Reproduction.model_validate(dict(run_job(spec, output_directory, False)))
    humans = load_human_means()
    published_means = load_means(Path(__file__).parent / "reference" / "bandit_model_means.csv")
    cells = [(cell.block, cell.teacher, cell.game) for cell in result.models[0].cells]
    solid = {
        "People": [
            RewardPoint(*c, humans[c]["reward"], 1.96 * humans[c]["reward_sem"]) for c in cells
        ]
    }
    solid |= {
        m.name: bandit_figures.get_reward_points(m)
        for m in result.models
        if m.name in PUBLISHED_AGREEMENT
    }
    dashed = {
        name: [
            RewardPoint(*row[["block", "teacher", "game", "reward"]])
            for row in published_means
            if f"{row['solver']} {row['estimator']}" == name
        ]
        for name in PUBLISHED_AGREEMENT
    }
    caption = "The paper's figure. Our models are solid, and the authors' are dashed."
    with figures.use_style():
        extra_contents = Contents(
            [], [bandit_figures.plot_rewards("paper", caption, solid, dashed)], {}, NOTES
        )
    write_files(render_report(result, extra_contents), output_directory)
    return result
