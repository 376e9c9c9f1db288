"""What each release stored opens, whole, and its unfinished work finishes."""

import os
from pathlib import Path

import pytest

import trouper
from tests.stores import app
from tests.support.effects import release
from tests.support.waiting import until
from trouper.bus.access import Access
from trouper.bus.backup import restore
from trouper.bus.envelope import VERSION


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_a_stored_fixture_opens(hasty, broker, monkeypatch, serve, version):
    monkeypatch.setenv("TROUPER_NAMESPACE", "trouper")
    await restore(Access(os.environ["NATS_URL"]), "trouper", Path(__file__).parent / f"stores/format-{version}.tar")
    app.done.clear()
    async with trouper.connect() as client:

        async def output(run_id):
            return (await client.run(run_id).result()).output

        old = await client.run("shop:Zo%C3%AB%20%2F%201:1").info()
        assert (old.output, old.user, old.labels) == ("charged", "ada", {"k": "v"})
        assert len((await client.run("shop:large").info()).input) == 300_000
        assert [(each.name, each.timezone) for each in await client.schedules()] == [("yearly", "Europe/Paris")]
        with pytest.raises(trouper.Conflict, match="was pruned"):
            await client.submit("shop", "charge", session="pruned", id="1")
        assert [(await client.run(f"shop:{id}").info()).status for id in ("far", "paused")] == ["scheduled", "paused"]
        requests, (letter,) = await client.approvals(), await client.dead_letters()
        assert sorted(each.tool for each in requests) == ["propose_plan", "refund"]

        release()
        await serve(*app.HOSTED, app.audit)
        for request in requests:
            await client.approve(request.id)
        await client.run("shop:paused").resume()
        assert await output((await client.retry_dead_letter(letter.id, "nothing")).id) == "nothing"
        assert [await output(f"{name}:lost") for name in ("shop", "front")] == ["charged held"] * 2
        assert await output("boss:lost") == {"shop": "charged held", "front": "charged held"}
        assert [await output(f"scarce:{id}") for id in ("holder", "waiter")] == ["held"] * 2
        assert [await output(f"shop:{id}") for id in ("asking", "paused")] == ["charged refunded", "refunded"]
        assert await output("shop:Zo%C3%AB%20%2F%201:2") == "nothing"
        assert len(await client.history("shop", "Zoë / 1")) == 6
        assert (await client.budget("agent/rate-1000w:shop")).spent == {"requests": 40}
        await client.raise_budget("run:shop:parked", requests=2)
        assert await output("shop:parked") == "charged"
        assert sorted([number async for number, _ in client.group("group").results()]) == [0, 1]
        assert await client.ask(app.Basket, "b", app.Add(item="oat")) == ["tea", "jam", "oat"]
        assert await output("planner:planned") == "Refunded."
        await client.run("errand:listening").signal("late", "new")
        assert await output("errand:listening") == ["charged", "charged", "new", "unread"]
        for id in ("ada", "copy"):
            texts = [each.text for each in await client.history("diary", id)]
            assert (len(texts), texts[0], texts[-1]) == (121, "Day 0 with [EMAIL]", "A postscript.")
            assert list((await client.session("diary", id).page("instructions")).values()) == ["Be brief."]
            assert "Many days." in (await (await client.submit("diary", "More", session=id)).result()).output
        await until(lambda: "shop:large" in app.seen)
        assert "charge" not in app.done
