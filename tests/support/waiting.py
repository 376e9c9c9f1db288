import asyncio
from contextlib import aclosing


async def first(events, type="", **data):
    """The first event of that type whose data matches."""
    async with aclosing(events):
        async for event in events:
            if event.type.startswith(type) and data.items() <= event.data.items():
                return event
    raise AssertionError(f"The events ended with no {type} {data}")


async def take(events, count):
    taken = []
    async with aclosing(events):
        async for event in events:
            taken.append(event)
            if len(taken) == count:
                break
    return taken


async def until(condition):
    """For what announces nothing, such as a file or a process."""
    while not (value := await made if asyncio.iscoroutine(made := condition()) else made):
        await asyncio.sleep(0.02)
    return value


async def types(run):
    return [event.type for event in await run.events()]


async def reaches(run, status):
    async def look():
        return info if (info := await run.info()).status == status else None

    return await until(look)


async def the_dead_letter(client):
    """It is stored a moment after the failure is announced."""
    (letter,) = await until(client.dead_letters)
    return letter


async def logged(caplog, text):
    await until(lambda: text in caplog.text)
