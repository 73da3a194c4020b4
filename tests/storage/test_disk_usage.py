"""The projection of when the disk will be full."""

from datetime import date, timedelta
from types import SimpleNamespace

import pytest

from dicomnode.maintenance.status import get_status
from dicomnode.storage import disk_usage
from dicomnode.storage.cases import add_to_total
from dicomnode.storage.files import RESERVE_BYTES
from dicomnode.storage.migrations import open_store

FREE_GB = 100


@pytest.fixture
def simulate_days(tmp_path, monkeypatch):
    """Return a function that stores some GB on each day, and returns the status after the last."""
    clock = SimpleNamespace(time=lambda: now)
    now, free_bytes = 1.8e9, FREE_GB * 1e9 + RESERVE_BYTES
    monkeypatch.setattr(disk_usage, "time", clock)
    disk = SimpleNamespace(free=free_bytes)
    monkeypatch.setattr(disk_usage, "shutil", SimpleNamespace(disk_usage=lambda _: disk))

    def simulate(daily_gb):
        nonlocal now
        for size_gb in daily_gb:
            disk_usage.record_usage_sample(store)
            now += 86_400
            with store.write() as txn:
                add_to_total(txn, "bytes", int(size_gb * 1e9))
        return get_status(store)

    with open_store(tmp_path / "data") as store:
        yield simulate


def test_a_new_node_has_no_projection(simulate_days):
    status = simulate_days([])
    assert (status.disk.growth_gb_per_day, status.disk.full_on, status.problems) == (None, None, [])


@pytest.mark.parametrize(("daily_gb", "is_problem"), [(2, False), (20, True)])
def test_steady_growth_gives_a_date(simulate_days, daily_gb, is_problem):
    status = simulate_days([daily_gb] * 20)
    expected_date = date.today() + timedelta(FREE_GB / daily_gb)
    assert status.disk.growth_gb_per_day == pytest.approx(daily_gb, abs=0.01)
    assert abs(date.fromisoformat(status.disk.full_on) - expected_date) <= timedelta(1)
    assert [status.disk.full_on in problem for problem in status.problems] == [True] * is_problem


def test_a_cache_that_has_filled_is_no_growth(simulate_days):
    assert simulate_days([150]).problems == []
    status = simulate_days([0.5])
    assert status.disk.growth_gb_per_day == pytest.approx(0.5, abs=0.01) and status.problems == []
