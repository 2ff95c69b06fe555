"""The clocks are replaced, so nothing here is timed."""

from fieldwise.kernels import crowding


def test_threads_are_halved_while_they_lose_their_cores_and_tried_again_ever_later(monkeypatch):
    clocks = {"perf_counter": 1.0, "thread_time": 0.0}
    for name in clocks:
        monkeypatch.setattr(crowding, name, lambda name=name: clocks[name])
    watcher = crowding.Crowding()

    def teams(n_free_cores, seconds):
        sizes = []
        for _ in range(10 * seconds):
            sizes.append(watcher.usable(8))
            with watcher.watching(sizes[-1]):
                clocks["perf_counter"] += 0.1
                clocks["thread_time"] += 0.1 if sizes[-1] <= n_free_cores else 0.05
        return sizes

    assert set(teams(8, 5)) == {8}
    crowded = teams(3, 100)
    assert crowded[:3] == [8, 4, 2] and set(crowded) == {8, 4, 2} and crowded.count(2) > 0.98 * len(crowded)
    assert teams(0, 1)[-1] == 1
    assert teams(8, 40)[-50:] == [8] * 50
