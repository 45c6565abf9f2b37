import pytest

from shmps.models.plan import choose_plan
from shmps.models.schedule import MOST_EPOCHS, plan_epoch
from shmps.models.settings import TrainingSettings


def epochs_of(held_out_losses, rows, **settings):
    plan = choose_plan(TrainingSettings(**settings), rows=rows, width=10, workers=2, from_scratch=True)
    epochs, losses, coming = [], [], iter(held_out_losses)
    while epoch := plan_epoch(plan, len(epochs), losses):
        epochs.append(epoch)
        if epoch.judged:
            losses.append(next(coming))
    return epochs


def test_given_epochs_all_run_at_a_falling_pace_that_averages_one():
    assert [epoch.pace for epoch in epochs_of([1, 2, 3], 1000, epochs=3)] == [1.5, 1, 0.5]


def test_the_search_speeds_up_then_slows_down_then_stops():
    epochs = epochs_of([0.6, 0.5, 0.499, 0.51, 0.498, 0.6, 0.6, 0.1], rows=10**6)
    assert [epoch.pace for epoch in epochs] == [1, 1, 1.5, 1.5, 0.75, 0.75, 0.375]


def test_small_data_is_refitted_as_far_as_the_best_epoch():
    epochs = epochs_of([0.6, 0.5, 0.4, 0.5, 0.5, 0.5], rows=20_000)
    assert [epoch.afresh for epoch in epochs].index(True) == 6
    assert sum(epoch.pace for epoch in epochs if epoch.refit) == pytest.approx(sum(e.pace for e in epochs[:3]))


def test_a_loss_that_keeps_falling_still_ends():
    assert len(epochs_of((0.995**number for number in range(10**6)), rows=10**6)) == MOST_EPOCHS


def test_a_few_held_out_rows_cannot_end_the_training_at_once():
    epochs = epochs_of([0.3, 0.4, 0.5, 0.6], rows=1000)
    assert sum(epoch.pace for epoch in epochs if epoch.refit) == 4


@pytest.mark.parametrize(("network_loss", "kept"), [(0.3, True), (0.3999, False)])
def test_a_network_follows_the_linear_part_and_is_refitted_only_for_a_clear_gain(network_loss, kept):
    epochs = epochs_of([0.5, 0.4, 0.4, 0.4, 0.4, *[network_loss] * 6], rows=20_000, model="fm")
    assert [epoch.linear_only for epoch in epochs if epoch.judged] == [True] * 5 + [False] * 6
    assert any(epoch.refit and not epoch.linear_only for epoch in epochs) == kept
