"""With a known truth, a 95% interval must cover it 92 to 98 times in 100. `pytest -s` prints the counts."""

import numpy as np
import pytest
from scipy.special import expit, ndtri

from raybat.evaluation import intervals, metrics
from raybat.evaluation.intervals import Groups, Sample, bounds

DRAWS = 100  # a standard error needs few, and the test must be quick
GAP = 0.05


def sample_of(scores_by_seed, labels, groups, weights):
    aucs = [metrics.measure(scores, labels, groups, weights, 0.5)[:, 0] for scores in scores_by_seed]
    return Sample(tuple(range(len(aucs))), np.array(aucs), Groups.of(groups, labels))


def experiment(rng, auc, labels, groups, frames, seeds, luck):
    """The scores of two methods whose true AUCs are GAP apart. In each class, a score's logit has variance 1.

    A group, a video, a method, a seed and a frame each add to it. `luck` moves a seed's own true AUC.
    """
    videos = len(labels) // frames

    def of_video():
        return np.repeat(rng.normal(size=videos), frames)

    shared = 0.6 * rng.normal(size=groups[-1] + 1)[groups] + 0.4 * of_video()
    for truth in (auc, auc - GAP):
        own = shared + 0.4 * of_video()
        shifts = 2**0.5 * ndtri(truth + rng.uniform(-luck, luck, seeds))
        yield [expit(own + 0.4 * of_video() + 0.4 * rng.normal(size=len(labels)) + shift * labels) for shift in shifts]


@pytest.mark.parametrize(
    ("count", "auc", "paired", "frames", "seeds", "luck"),
    [
        (20, 0.6, True, 1, 1, 0),
        (20, 0.8, True, 4, 1, 0),
        (20, 0.95, True, 1, 1, 0),
        (20, 0.8, False, 1, 1, 0),
        (20, 0.8, True, 1, 3, 0.05),
        (20, 0.8, True, 1, 2, 0.05),
        (200, 0.95, True, 1, 1, 0),
        (200, 0.6, False, 1, 1, 0),
        (200, 0.8, False, 1, 3, 0.05),
    ],
)
def test_intervals_cover_the_truth(count, auc, paired, frames, seeds, luck):
    """A group is a real video with its fake if `paired`, and else a single video."""
    videos = np.arange(2 * count if paired else count)
    labels, groups = np.repeat(videos % 2, frames), np.repeat(videos // (1 + paired), frames)
    rng, weights, covered = np.random.default_rng(0), metrics.bootstrap_weights(count)[: 1 + DRAWS], []
    for _ in range(600):
        methods = experiment(rng, auc, labels, groups, frames, seeds, luck)
        first, second = (sample_of(scores, labels, groups, weights) for scores in methods)
        mean, gap = intervals.mean(first), intervals.difference(first, second)
        covered.append([mean.low <= auc <= mean.high, gap.low <= GAP <= gap.high])
    rates = 100 * np.mean(covered, axis=0)
    print(f"\n{count=} {auc=} {paired=} {frames=} {seeds=}: AUC {rates[0]:.1f}, difference {rates[1]:.1f}")
    assert ((rates >= 92) & (rates <= 98)).all()


def one_model(scores, labels, groups):
    return sample_of([scores], labels, groups, metrics.bootstrap_weights(groups[-1] + 1))


def test_one_models_interval_is_that_of_one_seed_and_repeated_frames_do_not_narrow_it():
    data = np.random.default_rng(0).random(60), np.arange(60) % 2, np.arange(60) // 2
    once, often = (one_model(*(np.repeat(own, frames) for own in data)) for frames in (1, 10))
    _, low, high = intervals.mean(once)
    assert intervals.mean(often)[1:] == pytest.approx((low, high)) and 0.2 < high - low < 0.4
    assert np.ravel(intervals.of_one_model(once.values.T, once.groups)) == pytest.approx([low, high])


def test_a_perfect_score_on_few_videos_is_not_certain():
    labels = np.arange(12) % 2
    perfect = one_model(0.1 + 0.8 * labels, labels, np.arange(12) // 2)
    assert intervals.mean(perfect) == pytest.approx((1, 0.025 ** (1 / 6), 1))
    assert intervals.difference(perfect, perfect) == pytest.approx((0, -0.459, 0.459), abs=1e-3)


def test_one_real_video_bears_no_interval():
    sample = one_model(np.linspace(0, 1, 30), np.arange(30) != 10, np.arange(30))
    assert sample.mean == pytest.approx(19 / 29) and np.isnan(intervals.mean(sample)[1:]).all()


def test_seeds_that_happen_to_agree_do_not_hide_the_choice_of_videos():
    draws = np.random.default_rng(0).normal(0.6, 0.05, (3, 1000))  # the seeds err on other videos
    sample = Sample((0, 1, 2), np.column_stack([[0.6] * 3, draws]), Groups(50, 50))
    _, low, high = intervals.mean(sample)
    assert high - low == pytest.approx(2 * 1.96 * 0.05 / 3**0.5, rel=0.05)


def test_other_seeds_are_not_paired():
    values = np.repeat([[0.6], [0.7], [0.8]], 11, axis=1)
    first, groups = Sample((0, 1, 2), values + 0.05, Groups(50, 50)), Groups(50, 50)
    assert intervals.difference(first, Sample((0, 1, 2), values, groups)) == pytest.approx((0.05, 0.05, 0.05))
    assert intervals.difference(first, Sample((3, 4, 5), values, groups)).low == pytest.approx(0.05 - 0.351, abs=1e-3)


def test_no_result_on_a_few_groups_proves_more_than_a_perfect_one():
    groups = Groups(3, 3)
    assert bounds(0.78, 0.01, groups)[0] <= bounds(1.0, 0.0, groups)[0] < 0.5 < bounds(0.22, 0.01, groups)[1]
    assert bounds(0.78, 0.01, groups._replace(largest=100))[0] > 0.7  # a mean over sets rests on the large ones too
