from coded_exec.scheduling.forecast import Forecast, LatencyHistory


def after(*jobs):
    """The forecast after jobs that are each given by their median, their rescue and their lags."""
    history = LatencyHistory()
    for job in jobs:
        history.learn(*job)
    return history.forecast


def test_a_history_begins_knowing_nothing_unless_it_is_given_a_forecast():
    assert after() == Forecast(0, False, {})
    assert LatencyHistory(Forecast(3, True)).forecast == Forecast(3, True)


def test_a_shares_time_is_the_upper_quartile_of_the_last_sixteen_jobs():
    assert after(*[(time, False, {}) for time in (5, 1, 8, 3, 2, 7, 4, 6)]).share_time == 7
    assert after(*[(time, False, {}) for time in [99] * 20 + list(range(16))]).share_time == 12


def test_parity_starts_at_once_after_two_rescues_in_a_row_and_every_tenth_job_looks_again():
    rescued, quiet, eager = (1, True, {}), (1, False, {}), (1, None, {})
    assert not after(eager).eager
    assert not after(rescued).eager and not after(rescued, quiet, rescued).eager
    nine = [rescued, rescued] + [eager] * 9
    assert [after(*nine[:count]).eager for count in range(2, 12)] == [True] * 9 + [False]
    assert after(*nine, rescued).eager and not after(*nine, quiet).eager


def test_an_owner_is_allowed_the_lesser_lag_of_the_last_two_jobs():
    first, second = (1, False, {0: 2.0, 1: 3.0, 2: 5.0}), (1, False, {0: 4.0, 1: 1.5, 3: 9.0})
    assert after(first).lags == {}
    assert after(first, second).lags == {0: 2.0, 1: 1.5}
    assert after(first, (1, False, {}), second).lags == {}
