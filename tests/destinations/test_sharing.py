import asyncio

import pytest

from evalsinks.destinations.sharing import Sharing


async def test_a_hung_trip_ends_with_its_last_write_and_a_cancelled_write_takes_no_trip():
    trips, has_left = [], asyncio.Event()

    async def trip(items):
        trips.append(items)
        has_left.set()
        if "hung" in items:
            await asyncio.Event().wait()
        return [item.upper() for item in items]

    sharing = Sharing(trip)
    hung = asyncio.create_task(sharing.join("hung"))
    await has_left.wait()
    cancelled, *others = (asyncio.create_task(sharing.join(item)) for item in ("cancelled", "a", "b"))
    await asyncio.sleep(0)
    cancelled.cancel()
    hung.cancel()
    assert await asyncio.gather(*others) == ["A", "B"]
    assert trips == [["hung"], ["a", "b"]]


async def test_a_trips_fault_reaches_its_writes_and_no_later_one():
    async def trip(items):
        return [1 / item for item in items]

    sharing = Sharing(trip)
    with pytest.raises(ZeroDivisionError):
        await sharing.join(0)
    assert await sharing.join(2) == 0.5
